"""Ways to turn float tensors into a QuantWeight."""
