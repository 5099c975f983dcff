"""What other libraries call."""

import sys
from importlib import import_module


def register() -> None:
    """Let ``from_pretrained`` open our folders, if the user has loaded transformers."""
    if "transformers.modeling_utils" in sys.modules:
        import_module(".transformers", __name__)
