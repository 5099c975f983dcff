"""Quantization methods, which turn a float matrix into a QuantWeight: rounding and GPTQ."""
