"""For a size budget, find the loss that each scheme would cause in each layer."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CalibrationError, warn
from ..integrations import distributed, sentence_transformers
from ..methods.allocation import Sensitivity
from ..model.plan import Target
from ..progress import track
from ..scheme import Scheme
from . import own_text, packed, sensitivity, temporary
from .data import batches
from .data.batches import Batch
from .data.inputs import Inputs
from .run import Data, read

_TOKENS = 4096
"""The most calibration tokens that sensitivity is measured on."""
_BATCH_TOKENS = 1024
_OWN_TEXTS, _OWN_LENGTH = 16, 128
_COPY = Scheme.parse("int4-g32")


class Prices(NamedTuple):
    """A layer's loss in each scheme, and the cost [in] of a squared error in each column."""

    losses: Tensor
    costs: Tensor


def price(
    model: nn.Module,
    targets: Sequence[Target],
    schemes: Mapping[str, Sequence[Scheme]],
    data: Data,
    for_gptq: bool,
    rounds_inputs: bool,
) -> dict[str, Prices]:
    """The prices of ``targets``, by name. If the caller gave no data, it makes some up.

    They are kept in the journal, where a run for any other size finds them too.
    """
    settings = [f"{target.name} {list(map(str, schemes[target.name]))}" for target in targets]
    settings += [] if data.keys else [f"made up {data.count} {data.length}"]
    settings += ["rounded"] if data.keys and not for_gptq else []
    settings += [] if rounds_inputs else ["exact inputs"]
    journal = data.journal(model, chain(settings, (target.matrix() for target in targets)))
    found = distributed.from_first(lambda: journal.read_tensors("prices"))
    if found is None:
        with data.running(model), distributed.together():
            if measured := _measure(model, targets, data, for_gptq):
                if not rounds_inputs:
                    measured = [[replace(each, rounding=0) for each in some] for some in measured]
                prices = list(_prices(targets, schemes, measured))
                found = {
                    key: torch.cat([getattr(p, key) for p in prices]) for key in Prices._fields
                }
        ranks = list(filter(None, distributed.gather(found)))
        found = {key: torch.stack([each[key] for each in ranks]).mean(0) for key in Prices._fields}
        with distributed.together():
            journal.write_tensors("prices", found)
    losses = found["losses"].split([len(schemes[target.name]) for target in targets])
    costs = found["costs"].split([target.spec.in_features for target in targets])
    return {t.name: Prices(*pair) for t, *pair in zip(targets, losses, costs, strict=True)}


def _measure(
    model: nn.Module, targets: Sequence[Target], data: Data, for_gptq: bool
) -> list[list[Sensitivity]]:
    """Each target's sensitivities: as a layer, and as each table that has its weight.

    A process whose share of the data is empty gives an empty list.
    """
    layers = [target for target in targets if not isinstance(target.module, nn.Embedding)]
    tables = {t.name: [model.get_submodule(names[0]) for names in t.tied] for t in targets}
    # A head that is tied to a table is in memory anyway.
    copy = packed.copy([t for t in layers if not t.tied], _COPY, data.device)
    floats = [module for module in model.modules() if module not in copy]
    with (
        temporary.moved(floats, data.device),
        temporary.differentiable(floats),
        packed.standing_in(copy),
    ):
        samples = _few(data.samples) if data.keys else _own(model, layers, data)
        if not samples:
            return []
        # A classifier with no pad token takes one sequence at a time.
        joins = own_text.can_write(model) or Inputs(model).pad is not None
        found = sensitivity.measure(
            model,
            [target.module for target in layers],
            list(chain(*tables.values())),
            batches.join(samples, _BATCH_TOKENS if joins else 1),
            data.entry,
            for_gptq,
        )
    users = (dict.fromkeys([target.module, *tables[target.name]]) for target in targets)
    return [[found[module] for module in modules if module in found] for modules in users]


def _few(samples: Sequence[Batch]) -> Sequence[Batch]:
    """About ``_TOKENS`` tokens, from all through the data."""
    return samples[:: max(1, sum(sample.tokens for sample in samples) // _TOKENS)]


def _own(model: nn.Module, layers: Sequence[Target], data: Data) -> Sequence[Batch]:
    """Text that a language model writes; for another, random tokens or normal noise."""
    count, length = data.count or _OWN_TEXTS, data.length or _OWN_LENGTH
    inner = model.transformers_model if sentence_transformers.is_model(model) else None
    inputs = Inputs(inner if isinstance(inner, nn.Module) else model)
    generator = torch.Generator().manual_seed(0)
    made: Any
    if own_text.can_write(model):
        made = own_text.generate_texts(model, layers, data.entry, count, length)
    elif inputs.vocabulary is not None:
        made = torch.randint(inputs.vocabulary, (count, length), generator=generator, device="cpu")
    elif layers and not inputs.is_transformers:
        shape = count * length, layers[0].spec.in_features
        made = torch.randn(shape, generator=generator, device="cpu")
    else:
        raise CalibrationError(
            f"A size needs inputs, and none can be made up for a {type(model).__name__}. "
            "Pass some as calibration=, or give a scheme instead of a size."
        )
    return read(model, layers, made).samples


def _prices(
    targets: Sequence[Target],
    schemes: Mapping[str, Sequence[Scheme]],
    measured: Sequence[Sequence[Sensitivity]],
) -> Iterator[Prices]:
    """A layer that no data reaches may matter in use, so it is priced as a typical one."""
    prices: dict[int, Prices] = {}
    levels = []
    for index, target in enumerate(track(targets, "Pricing schemes")):
        if found := measured[index]:
            matrix = target.matrix()
            prices[index] = _price(matrix, schemes[target.name], found)
            levels.append(
                float(sum(each.columns.mean() for each in found)) / len(matrix) * _power(matrix)
            )
    if unseen := [target.name for index, target in enumerate(targets) if index not in prices]:
        more = f" and {len(unseen) - 3} more" if len(unseen) > 3 else ""
        warn(
            f"The output did not depend on {', '.join(map(repr, unseen[:3]))}{more} for this data, "
            "so they get the width of a typical layer. If they matter in use, calibrate on data "
            "that reaches them, with gradients left on in the model's forward."
        )
    for index, target in enumerate(targets):
        if index not in prices:
            matrix = target.matrix()
            rows, width = matrix.shape
            level = statistics.median(levels or [1.0]) * rows / max(_power(matrix), 1e-30)
            even = Sensitivity(
                torch.full((rows,), 1 / rows, device="cpu", dtype=torch.float64),
                torch.full((width,), level, device="cpu", dtype=torch.float32),
            )
            prices[index] = _price(matrix, schemes[target.name], [even])
        yield prices[index]


def _price(matrix: Tensor, schemes: Sequence[Scheme], found: Sequence[Sensitivity]) -> Prices:
    costs = torch.stack([each.columns for each in found]).sum(0)
    costs /= costs.max()
    return Prices(
        torch.stack([each.losses(matrix, schemes, costs) for each in found]).sum(0), costs
    )


def _power(matrix: Tensor) -> float:
    """The mean square of the weights."""
    return float(torch.linalg.vector_norm(matrix, dtype=torch.float32)) ** 2 / matrix.numel()
