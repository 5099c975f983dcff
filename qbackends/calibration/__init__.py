"""GPTQ for whole models: read the data, walk the model, quantize each layer as it is reached."""

from ..integrations.distributed import torchrun
from .run import calibrate

__all__ = ["calibrate", "torchrun"]
