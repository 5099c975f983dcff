"""How many bytes a model's weights will take when it is saved, found without reading them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, UsageError
from ..formats import Contents, LayerInfo, WritableFormat, registry
from ..formats.own import OwnFormat
from ..integrations import pretrained_saving
from ..integrations.pretrained import is_pretrained
from ..methods import rtn
from ..nn import float_layers
from ..nn.embedding import Embedding
from ..nn.linear import Linear
from ..scheme import Scheme
from ..weight import QuantWeight, fits
from .plan import Plan, Target, make_plan

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
_UNITS |= {f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)}
_UNITS |= {f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)}
_BITS = ("bit", "bits", "bpw")
# "1,500GB" is a fraction in much of the world, so only plain bytes may have commas.
_SIZE = re.compile(
    r"((?:\d{1,3}(?:,\d{3}){1,5}(?=\s*(?:bytes)?$)|\d{0,18}\.?\d{1,18})(?:e\+?\d{1,2})?)\s*([a-z]*)"
)
_ROW_STEP = 32
"""Every format takes the same bytes for each further run of this many rows."""


class Size(NamedTuple):
    """A number of bytes, or else of bits for each of a model's weights."""

    amount: Fraction
    in_bits: bool = False

    @classmethod
    def parse(cls, size: int | float | str) -> Size:
        text = str(size).strip().lower() if isinstance(size, str | Real) else ""
        if (match := _SIZE.fullmatch(text)) and (match[2] in _UNITS or match[2] in _BITS):
            amount = Fraction(match[1].replace(",", ""))
            if amount and (match[2] or amount.denominator == 1 or amount > 1000):
                return cls(amount * _UNITS.get(match[2], 1), match[2] in _BITS)
        raise UsageError(
            f"Cannot read the size {size!r}. Give bytes, as in '90MB', '1.2GiB' or 90000000, or "
            "bits for each weight, as in '4.5 bits'."
        )

    def nbytes(self, weights: int) -> int:
        return math.floor(self.amount * weights / 8 if self.in_bits else self.amount)


def bytes_text(nbytes: int) -> str:
    """Decimal units, rounded up, so that the text is a size that holds ``nbytes``."""
    unit = next((u for u in ("GB", "MB") if nbytes >= _UNITS[u.lower()]), "kB")
    return f"{math.ceil(Fraction(nbytes * 100, _UNITS[unit.lower()])) / 100:g}{unit}"


@lru_cache(256)
def sample(scheme: Scheme, rows: int, width: int, dtype: torch.dtype) -> QuantWeight:
    """A weight whose tensors have the dtypes that rounding ordinary values of ``dtype`` gives."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(rows, width, generator=generator, device="cpu", dtype=torch.float32)
    return rtn.quantize(values.to(dtype), scheme)


@lru_cache(4096)
def layer_bytes(
    format: WritableFormat, scheme: Scheme, rows: int, width: int, dtype: torch.dtype
) -> int:
    """The size of a layer, from the format's own encoding of two shorter ones."""
    few = min(rows, rows % _ROW_STEP + _ROW_STEP)
    short, longer = (
        sum(t.nbytes for t in format.encode(sample(scheme, count, width, dtype)).values())
        for count in (few, few + _ROW_STEP)
    )
    return short + (rows - few) // _ROW_STEP * (longer - short) + format.spare_bytes


def info(target: Target, scheme: Scheme, is_expert: bool = False) -> LayerInfo:
    """``target`` in ``scheme``, as a format is asked about it."""
    width, rows, dtype = target.spec.in_features, target.spec.out_features, target.spec.dtype
    kinds: dict[str, Any] = {
        "is_head": target.is_head,
        "is_tied": bool(target.tied),
        "is_expert": is_expert,
    }
    kinds["is_conv1d"] = float_layers.is_transposed(target.module)

    def unpack() -> QuantWeight:
        return sample(scheme, min(rows, _ROW_STEP), width, dtype)

    return LayerInfo(target.name, target.name, scheme, width, rows, unpack, **kinds)


def check_format(plan: Plan, format: WritableFormat) -> None:
    """Refuse now what ``save`` would refuse after all the work, as far as a plan shows it."""
    model, experts = plan.model, plan.expert_layers()
    planned = {target.name for target in plan.targets}
    contents = Contents(
        tuple(info(t, t.spec.scheme, t.module in experts) for t in plan.targets),
        is_pretrained=is_pretrained(model),
        skipped=tuple(t.name for t in make_plan(model, head=None).targets if t.name not in planned),
        experts=tuple(names[0] for names, _ in plan.experts),
    )
    family = getattr(getattr(model, "config", None), "model_type", None)
    cause = format.family_refusal(family) if isinstance(format, OwnFormat) else None
    if plan.targets and (cause := cause or registry.refusal(format, contents)):
        raise CheckpointError(
            f"The format '{format.name}' cannot hold this model: {cause}. "
            f"The format '{registry.FALLBACK.name}' holds any model."
        )


def narrow_dtype(parameters: Iterable[Tensor]) -> torch.dtype | None:
    """The 16-bit dtype that a float32 model was stored in, as its largest float matrix shows."""
    matrices = [p for p in parameters if is_wide(p) and p.ndim > 1]
    if (largest := max(matrices, key=Tensor.numel, default=None)) is None:
        return None
    return next((half for half in (torch.bfloat16, torch.float16) if fits(largest, half)), None)


def is_wide(tensor: object) -> bool:
    return type(tensor) is nn.Parameter and tensor.dtype == torch.float32 and not tensor.is_meta


class SavedSize:
    """Weighs the model that ``plan`` will make, as ``format`` will store it.

    Args:
        dtype: what the float tensors will be cast to before the save, if anything.

    Attributes:
        targets: the layers and tables that are still to be quantized.
        fixed: the bytes of everything else.
        weights: the number of the model's weights.
    """

    def __init__(
        self, plan: Plan, format: WritableFormat, dtype: torch.dtype | None = None
    ) -> None:
        self.format, self.dtype = format, dtype
        self.targets = [t for t in (*plan.targets, *plan.tables) if t.weight is None]
        self._tables = {id(table) for table in plan.tables}
        modules = dict(plan.model.named_modules(remove_duplicate=False))
        for names, experts in plan.experts:
            for name in names:
                modules.update(experts.named_modules(prefix=name, remove_duplicate=False))
        planned = {
            name
            for target in (*plan.targets, *plan.tables)
            for names in (target.names, *target.tied)
            for name in names
        }
        floats = dict(_floats(plan.model, modules, planned, format))
        done = [*_quantized(modules), *((t.weight, len(t.names)) for t in plan.targets if t.weight)]
        self.fixed = self._float_bytes(floats) + sum(
            copies * sum(tensor.nbytes for tensor in format.encode(weight).values())
            for weight, copies in done
        )
        self.weights = (
            sum(t.numel() for t in set(floats.values()) if isinstance(t, nn.Parameter))
            + sum(weight.in_features * weight.out_features for weight, _ in done)
            + sum(target.spec.in_features * target.spec.out_features for target in self.targets)
        )

    def nbytes(self, target: Target, scheme: Scheme) -> int:
        """The size of ``target`` in ``scheme``. A module is stored under each of its names."""
        spec, tied = target.spec, sum(map(len, target.tied))
        shape = spec.in_features, self.dtype or spec.dtype
        size = layer_bytes(self.format, scheme, spec.out_features, *shape)
        if id(target) in self._tables:
            return size * tied
        ties = tied * self.format.tie_bytes(scheme) if isinstance(self.format, OwnFormat) else 0
        return size * len(target.names) + ties

    def total(self) -> int:
        """The size with each target in the scheme that it has now."""
        common = None
        if self.targets:
            layers = tuple(info(target, target.spec.scheme) for target in self.targets)
            common = self.format.common_scheme(Contents(layers))
        return self.fixed + sum(self.nbytes(t, common or t.spec.scheme) for t in self.targets)

    def _float_bytes(self, floats: Mapping[str, Tensor]) -> int:
        narrow = None if self.dtype else narrow_dtype(floats.values())
        total = 0
        for name, tensor in floats.items():
            dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
            dtype = narrow if narrow and is_wide(tensor) and fits(tensor, narrow) else dtype
            each = dtype.itemsize
            if isinstance(self.format, OwnFormat):
                each = self.format.float_bytes(name, tensor.ndim, dtype)
            total += tensor.numel() * each
        return total


def _floats(
    model: nn.Module, modules: Mapping[str, nn.Module], planned: set[str], format: WritableFormat
) -> Iterator[tuple[str, Tensor]]:
    """The tensors that will be stored unquantized, by name."""
    repeats = format.repeats_tied_weights
    ties = pretrained_saving.declared_ties(model) if is_pretrained(model) and not repeats else {}
    ours = {m for layer in modules.values() if isinstance(layer, Linear) for m in layer.modules()}
    found: dict[str, Any] = {}
    for path, module in modules.items():
        prefix = f"{path}.".lstrip(".")
        if path in planned or module in ours or isinstance(module, Embedding):
            nn.Module._save_to_state_dict(module, found, prefix, keep_vars=True)
            found.pop(f"{prefix}weight", None)
        else:
            module._save_to_state_dict(found, prefix, keep_vars=True)
    found = {key: value for key, value in found.items() if isinstance(value, Tensor)}
    return ((key, t) for key, t in found.items() if found.get(ties.get(key, "")) is not t)


def _quantized(modules: Mapping[str, nn.Module]) -> Iterator[tuple[QuantWeight, int]]:
    """The weights that are already ours, each with the number of times that it is stored."""
    present = set(modules.values())
    layers = [
        m.head if isinstance(m, Embedding) and m.head not in present else m
        for m in modules.values()
    ]
    return ((layer.unpack(), 1) for layer in layers if isinstance(layer, Linear))
