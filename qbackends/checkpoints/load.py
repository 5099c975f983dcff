"""``load``: open a checkpoint, a layer at a time, without ever building the float model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError, WeightError, warn
from ..integrations import distributed
from ..integrations.pretrained import is_pretrained
from ..methods import calls, rtn
from ..methods.base import Method
from ..model.budget import Budget
from ..model.mark import is_quantized
from ..model.plan import NEW, Plan, Target, float_reason, make_plan, note_float
from ..model.quantize import quantize
from ..model.request import DEFAULT_HEAD, SchemeRequest
from ..nn.slicing import concatenate
from ..scheme import Scheme
from ..selection import BackendRequest, Selector, layer_name
from ..weight import FLOATS, QuantWeight
from .checkpoint import Checkpoint, dotted
from .containers.hub import Hub
from .restoring import FLOAT_IN_CHECKPOINT, restore
from .source import Source
from .tokenizer import note_origin


def load(
    path: str | os.PathLike[str],
    *,
    scheme: SchemeRequest = None,
    backend: BackendRequest = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int = "cpu",
    calibration: Any = None,
    skip: str | Iterable[str] = (),
    head: Scheme | str | None = DEFAULT_HEAD,
    tokenizer: Any = None,
    model: type | nn.Module | None = None,
    config: Any = None,
    revision: str | None = None,
    ignore: str | Iterable[str] = (),
    subfolder: str = "",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    embedding: Scheme | str | None = None,
    size: int | float | str | None = None,
    save_as: str | None = None,
    method: str | None = None,
) -> Any:
    """Open a folder, a weights file, a GGUF file or a hub id, and return the model in eval mode.

    Quantized layers load exactly as they are stored. ``scheme`` quantizes the layers that are
    stored in float, and ``head`` a float output layer; they, ``backend``, ``calibration``,
    ``skip``, ``tokenizer``, ``embedding``, ``size``, ``save_as`` and ``method`` mean what they
    do for ``apply``. With none of them, floats stay floats. A suffix, as in "org/repo:Q4_K_M",
    picks one of several GGUF models.

    Args:
        dtype: of the activations and the float tensors. "auto" is the checkpoint's own. None is
            float32 on a CPU and "auto" elsewhere.
        model: a transformers class or Auto class, instead of the config's architecture; or any
            float module, of which a copy is filled. A class for another task, such as a classifier,
            gets a new float head, with a warning.
        config: a config, or its file, folder or hub id, for weights that come without one.
        revision: a branch, tag or commit on the hub.
        ignore: names or glob patterns of stored tensors to drop.
        subfolder: where the checkpoint is within ``path``. "org/repo/sub" says the same.
        token: for a private or gated repository, instead of the stored login.
        cache_dir: where downloads are kept, instead of the hub's own cache.
    """
    selector, device = Selector.of(backend), parse_device(device)
    dtype, budget = parse_dtype(dtype, device), Budget.of(size, save_as, scheme, head, embedding)
    chosen = None if method is None else calls.choose(method, calibration is not None, bool(budget))
    ignore = [ignore] if isinstance(ignore, str) else list(ignore or ())
    hub = Hub(revision, token, cache_dir)
    checkpoint = Checkpoint(path, config=config, ignore=ignore, hub=hub, subfolder=subfolder)
    with torch.inference_mode(False):
        source = Source(checkpoint, dtype, device, model)
    options = {"tokenizer": tokenizer}
    return assemble(
        source, selector, scheme, skip, head, calibration, options, embedding, budget, chosen
    )


def parse_device(device: torch.device | str | int) -> torch.device:
    """Read a ``device=`` argument. The result has its index, as the tensors on it will."""
    found = distributed.usable(device)
    if found.type == "meta":
        raise UsageError("The meta device holds no values. Load onto 'cpu' or an accelerator.")
    return found


def parse_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype | str:
    """Read a ``dtype=`` argument, as a float dtype or "auto"."""
    if dtype is None:
        return torch.float32 if device.type == "cpu" else "auto"
    found: Any = dtype
    if isinstance(dtype, str) and dtype != "auto":
        found = vars(torch).get(dtype.lower().removeprefix("torch."))
    if found != "auto" and found not in FLOATS:
        raise UsageError(f"Cannot load in {dtype!r}. Use float32, bfloat16, float16 or 'auto'.")
    return found  # type: ignore[no-any-return]


def assemble(
    source: Source,
    selector: Selector,
    scheme: SchemeRequest = None,
    skip: str | Iterable[str] = (),
    head: Scheme | str | None = DEFAULT_HEAD,
    calibration: Any = None,
    options: Mapping[str, Any] | None = None,
    embedding: Scheme | str | None = None,
    budget: Budget | None = None,
    method: Method | None = None,
) -> Any:
    """Fill the skeleton of ``source``, quantizing what is asked. ``options`` go to calibration."""
    model, checkpoint = source.model, source.checkpoint
    has_method = method is not None or calibration is not None
    method = method or calls.choose(None, calibration is not None)
    with torch.inference_mode(False), torch.no_grad():
        restore(source, selector)
        plan = _plan(source, scheme, skip, head, embedding, has_method, budget)
        if not (method.needs_data or budget):
            # The largest go first, while there is room for the copies that packing makes.
            plan.targets.sort(key=lambda t: -t.spec.in_features * t.spec.out_features)
        quantize(
            plan, method, selector, calibration, options, read_floats=source.fill, budget=budget
        )
    source.close()
    for note in checkpoint.notes:
        warn(f"{checkpoint.location}: {note}", stacklevel=3)
    if is_pretrained(model):
        if checkpoint.repo is not None:  # PEFT writes this name into an adapter, for other machines
            model.name_or_path = model.config.name_or_path = checkpoint.repo
        if is_quantized(model) or checkpoint.location.is_file():
            note_origin(model, checkpoint.location)
    return model


def _plan(
    source: Source,
    scheme: SchemeRequest,
    skip: str | Iterable[str],
    head: Scheme | str | None,
    embedding: Scheme | str | None,
    has_method: bool,
    budget: Budget | None,
) -> Plan:
    """The plan for the layers that are stored in float."""
    model, is_float = source.model, source.checkpoint.format is None
    is_asked = scheme is not None or budget is not None or has_method
    for key in source.match.new:
        note_float(source.match.owner(key), NEW)
    plan = budget.plan(model, skip) if budget else make_plan(model, scheme, skip, head, embedding)
    plan.leave_float(lambda target: float_reason(target.module))
    if not is_float:
        plan.keep_earlier_floats(budget or scheme, head, FLOAT_IN_CHECKPOINT)
    elif not is_asked:
        plan.keep_earlier_floats(scheme, head, "no scheme was asked for")
    if is_float and not (plan.targets or plan.tables):
        return Plan(source.model)  # with no reasons noted, a later `apply` takes every layer
    if is_asked and not is_float:
        source.checkpoint.note(
            "Layers that are already quantized stay as they are stored, since rounding twice "
            "would add error. To change their scheme, start from the float model."
        )
    plan.tables = [table for table in plan.tables if not float_reason(table.module)]
    for targets in (plan.targets, plan.tables):
        for target in targets:
            target.spec = replace(target.spec, device=source.device)
        targets[:] = [_Stored(**vars(target), source=source) for target in targets]
    return plan


@dataclass
class _Stored(Target):
    """A target whose float weight is still in its file, and is read a block of rows at a time."""

    source: Source = field(kw_only=True)

    def _blocks(self) -> Iterable[Tensor]:
        for stored in self.source.matrix_blocks(self.name, self.spec.dtype):
            block = stored.to(self.spec.device)
            try:
                rtn.check_float(block, "")
            except WeightError:
                cause = "holds NaN or inf. Fetch the checkpoint again, or save it anew"
                raise self.source.error(dotted(self.name, "weight"), cause) from None
            yield block

    def matrix(self) -> Tensor:
        return torch.cat(list(self._blocks()))

    def check(self, method: Method) -> None:
        # The values are checked as they are read.
        calls.check(method, self.spec.scheme, layer_name(self.name))

    def take_weight(self, method: Method) -> QuantWeight:
        if self.weight is None:
            self.source.fill_bias(self.name, self.module)
            self.weight = concatenate([self.quantize(method, b) for b in self._blocks()])
            assert self.weight is not None
        return super().take_weight(method)
