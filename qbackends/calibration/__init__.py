"""Calibration: run data through a model, and give a method each layer's input statistics."""
