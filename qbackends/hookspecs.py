"""The pluggy hooks through which backends, decoders, formats and methods are found."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from .decode import Decoder
    from .formats import Format
    from .interface import QuantLinear
    from .methods import Method

PROJECT = "qbackends"
"""The pluggy project name, and the entry-point group."""

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def qbackends_quant_linears() -> Iterable[type[QuantLinear]]:
    """Return the QuantLinear classes that this plugin provides."""
    raise NotImplementedError


@hookspec
def qbackends_decoders() -> Iterable[type[Decoder]]:
    """Return the Decoder classes that this plugin provides, each named after its backend."""
    raise NotImplementedError


@hookspec
def qbackends_formats() -> Iterable[type[Format]]:
    """Return the checkpoint formats that this plugin provides."""
    raise NotImplementedError


@hookspec
def qbackends_methods() -> Iterable[type[Method]]:
    """Return the quantization methods that this plugin provides."""
    raise NotImplementedError
