"""What is timed: a layer and a number of rows, on a backend or in float."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import nn

from .. import registry, samples
from ..errors import UsageError
from ..interface import LayerSpec
from ..model.plan import make_plan
from ..nn.linear import Linear
from ..scheme import Scheme
from ..selection import Selector

FLOAT = "float"
_MOST_VALUES = 1 << 31
"""The limit on a weight, an input and a result."""
_TURN_BYTES, _MOST_COPIES, _TURN_SECONDS = 64 << 20, 16, 0.03


@dataclass(frozen=True)
class Case:
    spec: LayerSpec
    rows: int

    def __str__(self) -> str:
        return f"{self.spec}, {self.rows} row{'s' * (self.rows > 1)}"


def parse_shape(text: str) -> tuple[int, int]:
    if (
        match := re.fullmatch(r"([1-9]\d{0,9})\s*[x*]\s*([1-9]\d{0,9})", text.strip().lower())
    ) is None:
        raise UsageError(
            f"Cannot read the shape {text!r}. Give inputs and outputs, as in 4096x11008."
        )
    return int(match[1]), int(match[2])


def shapes_of(model: nn.Module) -> list[tuple[int, int]]:
    """The distinct (inputs, outputs) of the layers that ``apply`` would quantize, less the head."""
    specs = (target.spec for target in make_plan(model, head=None).targets)
    return list(dict.fromkeys((spec.in_features, spec.out_features) for spec in specs))


def every(
    schemes: Sequence[str] = (),
    shapes: Sequence[tuple[int, int]] = (),
    rows: Sequence[int] = (),
    *,
    device: torch.device,
    dtype: torch.dtype | None = None,
) -> list[Case]:
    """Each combination, with the rows varying fastest. What is not given has a quick default."""
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.float16)
    wanted = product(schemes or ("int4", "int8"), shapes or [(4096, 4096)], rows or (1, 8, 128))
    found = []
    for scheme, (inputs, outputs), count in wanted:
        if max(inputs * outputs, count * inputs, count * outputs) > _MOST_VALUES:
            raise UsageError(
                f"{count} rows of a layer of {inputs}x{outputs} pass the limit of {_MOST_VALUES:,} "
                "values in a tensor. Give fewer rows or a smaller shape."
            )
        found.append(
            Case(LayerSpec(Scheme.parse(scheme, inputs), inputs, outputs, device, dtype), count)
        )
    return list(dict.fromkeys(found))


def backends(named: Iterable[str]) -> list[str]:
    """The named backends, which must exist, or else all that run on real hardware."""
    if labels := [registry.label(registry.find(name)) for name in named]:
        return list(dict.fromkeys(labels))
    return [name for name, kind in registry.discover().backends.items() if not kind.interpreted]


class Calls:
    """Copies of a case's layer. A backend that declines it or fails its trial raises BackendError.

    Attributes:
        nbytes: the size of the weight, as every backend is given it.
    """

    def __init__(self, case: Case, contender: str, copies: int = _MOST_COPIES) -> None:
        spec, self.device = case.spec, case.spec.device
        weight, self.x = samples.random_weight(spec), samples.exact_input(spec, case.rows)
        self.nbytes = sum(tensor.nbytes for tensor in weight.tensors().values())
        self.layers: list[nn.Module] = []
        if contender == FLOAT:
            values = weight.dequantize().to(spec.dtype)
            self.nbytes = values.nbytes
        else:
            selector = Selector(contender)
        for _ in range(min(copies, -(-_TURN_BYTES // self.nbytes))):
            if contender == FLOAT:
                layer = nn.Linear(spec.in_features, spec.out_features, False, device="meta")
                layer.weight = nn.Parameter(values.clone(), requires_grad=False)
            else:
                own = weight.select(torch.arange(spec.out_features, device=spec.device))
                layer = Linear(own, backend=selector, dtype=spec.dtype)
            self.layers.append(layer)

    def time(self) -> float:
        """The seconds that a call takes. No copy is called twice, so none is in a cache."""
        wait(self.device)
        start, count = time.perf_counter(), 0
        while count < len(self.layers) and not (
            count and time.perf_counter() > start + _TURN_SECONDS
        ):
            self.layers[count](self.x)
            count += 1
        wait(self.device)
        return (time.perf_counter() - start) / count


def wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
