"""Fill an empty model from its checkpoint, rounding the layers that were asked for."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import QuantWarning, UsageError, WeightError
from ..formats.base import FLOATS
from ..methods import rtn
from ..model import swap
from ..model.mark import ORIGIN, is_quantized
from ..model.plan import SchemeRequest, Target, make_plan
from ..model.quantize import DEFAULT_HEAD, choose_backends, finish
from ..nn.joined import concatenate
from ..progress import track
from ..scheme import Scheme
from ..selection import Selector
from ..weight import QuantWeight
from .checkpoint import Checkpoint, dotted
from .containers.hub import Hub
from .containers.writing import is_pretrained
from .restoring import restore
from .source import Source


def source_of(
    path: str | os.PathLike[str],
    dtype: torch.dtype | str | None,
    device: torch.device | str | int,
    model: type | nn.Module | None,
    config: Any,
    ignore: str | Iterable[str] = (),
    hub: Hub | None = None,
    subfolder: str = "",
    drops_head: bool = False,
) -> Source:
    """A checkpoint and its empty model, from the arguments of ``load``."""
    device = parse_device(device)
    dtype = parse_dtype(dtype, device)
    ignore = [ignore] if isinstance(ignore, str) else list(ignore or ())
    checkpoint = Checkpoint(path, config=config, ignore=ignore, hub=hub, subfolder=subfolder)
    return Source(checkpoint, dtype, device, model, drops_head)


def parse_device(device: torch.device | str | int) -> torch.device:
    """``device`` with its index, as its tensors will name it."""
    try:
        found = torch.empty(0, device=device).device
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot load onto the device {device!r}: {cause}") from error
    if found.type == "meta":
        raise UsageError("The meta device holds no values. Load onto 'cpu' or an accelerator.")
    return found


def parse_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype | str:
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
) -> Any:
    """Fill the model of ``source``. ``options`` are for calibration."""
    model, checkpoint = source.model, source.checkpoint
    with torch.inference_mode(False), torch.no_grad():
        restore(source, selector)
        targets = _plan(source, scheme, skip, head, calibration is not None)
        selectors = choose_backends(targets, selector)

        def install(target: Target, weight: QuantWeight) -> nn.Module:
            return swap.install(model, target, weight, selectors[target.name])

        if calibration is not None and targets:
            from ..calibration import calibrate

            source.fill(but={target.module for target in targets})
            calibrate(model, targets, calibration, install, **(options or {}))
        else:
            # The largest go first, while there is room for the copies that packing makes.
            targets.sort(key=lambda target: -target.spec.in_features * target.spec.out_features)
            for target in track(targets, "Quantizing"):
                source.fill_bias(target.name, target.module)
                install(target, target.rounded())
        source.fill()
    source.close()
    for note in checkpoint.notes:
        warnings.warn(f"{checkpoint.folder}: {note}", QuantWarning, stacklevel=3)
    finish(model)
    if is_pretrained(model):
        if checkpoint.repo is not None:  # PEFT writes this name into an adapter, for other machines
            model.name_or_path = model.config.name_or_path = checkpoint.repo
        if is_quantized(model):
            vars(model)[ORIGIN] = os.path.abspath(checkpoint.folder)
    return model


@dataclass
class _Stored(Target):
    """A layer to quantize whose weight is still in its file."""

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

    def rounded(self) -> QuantWeight:
        weight = concatenate([rtn.quantize(block, self.spec.scheme) for block in self._blocks()])
        assert weight is not None
        return weight


def _plan(
    source: Source,
    scheme: SchemeRequest,
    skip: str | Iterable[str],
    head: Scheme | str | None,
    calibrated: bool,
) -> list[_Stored]:
    """The float layers to quantize. Those that stay float get their reasons."""
    model, is_float = source.model, source.checkpoint.format is None
    body = scheme is not None or (calibrated and is_float)
    with_head = head is not DEFAULT_HEAD or (body and is_float)
    for key in source.layout.new:
        swap.keep_float(source.layout.owner(key), "it is new: the checkpoint lacks it")
    plan = make_plan(model, scheme, skip, head)
    reason = "no scheme was asked for" if is_float else "it is float in the checkpoint"
    targets = []
    for target in plan.targets:
        if (with_head if target.is_head else body) and not swap.float_reason(target.module):
            target.spec = replace(target.spec, device=source.device)
            targets.append(_Stored(**vars(target), source=source))
        elif not is_float or with_head:
            plan.floats.append((target.module, swap.float_reason(target.module) or reason))
    for names, experts in plan.experts:
        if body:
            swap.replace(model, names, experts)
        elif not is_float or with_head:
            plan.floats.append((model.get_submodule(names[0]), reason))
    if targets or not is_float:
        for module, why in plan.floats:
            swap.keep_float(module, why)
    if not is_float and (scheme is not None or calibrated):
        source.checkpoint.note(
            "Layers that are already quantized stay as they are stored, since rounding twice "
            "would add error. To change their scheme, start from the float model."
        )
    return targets
