"""Calibration and evaluation data: from files, texts and tensors to batches that a model takes."""
