"""Calibration: run data through a model, and give a method each layer's input statistics."""

from ..integrations.distributed import torchrun
from .run import calibrate

__all__ = ["calibrate", "torchrun"]
