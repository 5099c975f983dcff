"""What is done to a whole model: quantizing, dequantizing, reporting and evaluating."""
