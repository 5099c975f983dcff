"""Pluggable quantization backends for PyTorch and transformers.

Names are imported on first use, so that ``import qbackends`` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    BackendError,
    CalibrationError,
    CheckpointError,
    Error,
    InputError,
    QuantWarning,
    UsageError,
    WeightError,
)
from .hookspecs import hookimpl
from .scheme import Scheme

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "CalibrationError",
    "CheckpointError",
    "Error",
    "InputError",
    "LayerSpec",
    "Linear",
    "QuantLinear",
    "QuantWarning",
    "QuantWeight",
    "Report",
    "Scheme",
    "UsageError",
    "WeightError",
    "apply",
    "dequantize",
    "evaluate",
    "hookimpl",
    "load",
    "load_tokenizer",
    "report",
    "save",
]

_LAZY = {
    "LayerSpec": "interface",
    "Linear": "nn.linear",
    "QuantConfig": "integrations.transformers",  # not in __all__: it needs transformers
    "QuantLinear": "interface",
    "QuantWeight": "weight",
    "Report": "reporting",
    "apply": "model.apply",
    "dequantize": "model.dequantize",
    "evaluate": "evaluation",
    "load": "checkpoints.load",
    "load_tokenizer": "checkpoints.tokenizer",
    "report": "reporting",
    "save": "checkpoints.save",
}

if TYPE_CHECKING:
    from .checkpoints.load import load
    from .checkpoints.save import save
    from .checkpoints.tokenizer import load_tokenizer
    from .evaluation import evaluate
    from .integrations.transformers import QuantConfig as QuantConfig
    from .interface import LayerSpec, QuantLinear
    from .model.apply import apply
    from .model.dequantize import dequantize
    from .nn.linear import Linear
    from .reporting import Report, report
    from .weight import QuantWeight
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_LAZY[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
