"""The code that deals with other libraries. Their private names are used nowhere else."""

import sys
from importlib import import_module


def register(model: object) -> None:
    """If the user has loaded transformers, let it open our folders and dequantize ``model``."""
    if "transformers.modeling_utils" in sys.modules:
        import_module(".transformers", __name__).attach(model)
