"""What other libraries need in order to load, place and save a quantized model."""
