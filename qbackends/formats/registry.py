"""The choice among formats, when a checkpoint is read or written."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from ..errors import CheckpointError, Error, UsageError, describe, warn
from ..registry import discover
from ..scheme import Scheme
from .base import Format, Settings, Shapes, WritableFormat, ending_in
from .contents import Contents
from .floats import Floats
from .gguf import Gguf
from .native import Native
from .own import OwnFormat

T = TypeVar("T")
F = TypeVar("F", bound=Format)

FALLBACK = Native()
"""The format that holds any model."""
UNQUANTIZED = Floats()
"""The format of a checkpoint that has no quantized layers."""
ONE_FILE = Gguf()
"""The format that is written as a file, not a folder."""

_FLOAT_HEAD = "Call qbackends.apply(model, head=None), which makes it float and changes no value"


def every() -> list[Format]:
    """The core's formats, then the plugins'. Detection takes the first one that fits."""
    return [FALLBACK, UNQUANTIZED, ONE_FILE, *discover().formats.values()]


def readable() -> list[Format]:
    return [format for format in every() if format.marks]


def writables() -> list[WritableFormat]:
    return [format for format in every() if isinstance(format, WritableFormat)]


def _find(name: str, among: Iterable[F]) -> F | None:
    return next((format for format in among if name in (format.name, *format.aliases)), None)


def _ask(format: Format, question: Callable[..., T], *arguments: object) -> T | None:
    """Every format is asked about every checkpoint, so one plugin's fault must not stop them."""
    try:
        return question(*arguments)
    except Error:
        raise
    except Exception as error:
        warn(
            f"The format '{format.name}' is passed over, since it failed ({describe(error)}). "
            "Repair or uninstall its plugin."
        )
        return None


def writable(name: str) -> WritableFormat:
    """The format that a caller has asked to write."""
    found = _find(name.strip().lower(), writables()) if isinstance(name, str) else None
    if found is None:
        known = ", ".join(format.name for format in writables())
        raise UsageError(
            f"Cannot write the format {name!r}. Use one of {known}.{discover().failures_text()}"
        )
    return found


def translated(settings: Settings) -> Settings:
    for format in every():
        settings = _ask(format, format.translate, settings) or settings
    return settings


def stacks(stored: Shapes) -> dict[str, tuple[str, str]]:
    found = (_ask(format, format.stacks, stored) or {} for format in readable())
    return {key: names for each in found for key, names in each.items()}


def labelled(settings: Settings) -> Format | None:
    """The format that the settings name, if they name one."""
    if settings.label is None:
        return None
    if (found := _find(settings.label, readable())) is None:
        known = ", ".join(format.name for format in readable())
        raise CheckpointError(
            f"its format ('quant_method') is {settings.label!r}, which we do not read; we read "
            f"{known}, and a plugin can add others{discover().failures_text()}"
        )
    return found


def detect(stored: Shapes, settings: Settings) -> Format | None:
    """The format of the stored tensors, or None for floats. A label counts if the tensors agree."""
    claimed = labelled(settings)
    if claimed is not None and ending_in(stored, *claimed.marks):
        return claimed
    return next((f for f in readable() if _ask(f, f.detect, stored, settings)), None)


def layer_prefixes(format: Format, stored: Shapes) -> list[str]:
    """The name of each quantized layer with a final dot, or "" for a model of one layer."""
    found = ending_in(stored, *format.marks)
    if "weight" in format.shares:
        # Integers under a float weight's name are a layer that has lost its other tensors.
        weights = ending_in(stored, "weight")
        found += [p for p in weights if not stored[f"{p}weight"].dtype.is_floating_point]
    if format is FALLBACK:  # a header with no other tensors stands for a tied table
        found = [p for p in found if f"{p}packed" in stored or f"{p}scales" in stored]
    return list(dict.fromkeys(found))


def candidates(contents: Contents) -> list[WritableFormat]:
    """The formats that ``save`` may choose by itself for a model, the best first."""
    if not contents.is_pretrained:
        return [FALLBACK]
    priorities = {format: _ask(format, format.priority, contents) or 0 for format in writables()}
    ranked = sorted(priorities, key=lambda format: -priorities[format])
    return [format for format in ranked if priorities[format] > 0]


def shared(contents: Contents) -> list[WritableFormat]:
    """The formats to suggest for a model that other tools should open."""
    found = (format for format in writables() if not isinstance(format, OwnFormat))
    return [format for format in found if _ask(format, format.priority, contents)]


def unsupported(format: WritableFormat, schemes: Iterable[Scheme]) -> str | None:
    """Why ``format`` must not be asked about these schemes: it has not listed their features."""
    return next(filter(None, (scheme.unsupported(format.features) for scheme in schemes)), None)


def refusal(format: WritableFormat, contents: Contents) -> str | None:
    """Why ``format`` cannot hold a model exactly, or None if it can."""
    if cause := unsupported(format, (layer.scheme for layer in contents.layers)):
        return cause
    if isinstance(format, OwnFormat):
        return format.model_refusal(contents)
    return _shared_refusal(format, contents)


def _shared_refusal(format: WritableFormat, contents: Contents) -> str | None:
    """Other tools decide from the settings which layers are quantized, and leave a layer that they
    guess wrong with random weights. So a model that they would get wrong is refused."""
    if not contents.layers:
        return "no layer is quantized. Call qbackends.apply(model) first"
    for layer in contents.layers:
        if layer.is_tied or (layer.is_head and not format.quantizes_head):
            what = "a head that is tied to the embedding" if layer.is_tied else "the head"
            return f"its readers keep {what} in float, and '{layer.name}' is not. {_FLOAT_HEAD}"
    if contents.scaled_activations and not format.has_activation_scales:
        return f"it has no place for the scales of '{contents.scaled_activations[0]}'"
    for name in contents.irregular_experts:
        return f"its readers cannot rebuild the experts '{name}'. Use skip=['experts']"
    if cause := format.model_refusal(contents) or contents.shared_obstacle:
        return cause
    scheme = format.common_scheme(contents)
    for layer in contents.layers:
        if cause := format.layer_refusal(replace(layer, scheme=scheme or layer.scheme)):
            return f"for '{layer.name}', {cause}"
    return None
