"""Context managers that change a model, or torch's modes, and undo the change afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..model.plan import Target


@contextmanager
def overridden(entries: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Set ``table[key] = value`` for each (table, key, value), and undo that afterwards."""
    with ExitStack() as undo:
        for table, key, value in entries:
            if key in table:
                undo.callback(table.update, {key: table[key]})
            else:
                undo.callback(table.pop, key, None)
            table[key] = value
        yield


def loaded(targets: Iterable[Target], device: torch.device) -> AbstractContextManager[None]:
    """Read the weights that are on the meta device, and drop them afterwards."""

    def read(target: Target) -> nn.Parameter:
        matrix = target.matrix().to(device)
        stored = matrix if isinstance(target.module, nn.Linear) else matrix.T
        return nn.Parameter(stored, requires_grad=False)

    absent = [target for target in targets if target.module.weight.is_meta]
    return overridden((target.module._parameters, "weight", read(target)) for target in absent)


def moved(
    modules: Iterable[nn.Module], device: torch.device | None
) -> AbstractContextManager[None]:
    """Give these modules copies of their tensors on ``device``, then the originals back."""
    originals = [
        (table, key, tensor)
        for module in (modules if device is not None else ())
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None and not tensor.is_meta and tensor.device != device
    ]
    distinct = {tensor for _, _, tensor in originals}  # tied tensors stay tied
    copies = {tensor: tensor.detach().to(device) for tensor in distinct}
    return overridden((table, key, copies[tensor]) for table, key, tensor in originals)


def differentiable(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Copy the tensors that were made in inference mode, which autograd refuses to keep."""
    return overridden(
        (table, key, tensor.clone())
        for module in modules
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None and tensor.is_inference()
    )


def intercepted(
    modules: Iterable[nn.Module], call: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Have ``call(module, its forward, *args, **kwargs)`` stand in for each module's forward."""
    return overridden((vars(m), "forward", partial(call, m, m.forward)) for m in modules)


@contextmanager
def undone_on_interrupt(model: nn.Module) -> Iterator[None]:
    """Put the modules back as they were after a Ctrl-C, which may cut a step's clean-up short."""
    modules = list(model.modules())
    tables: list[Any] = [table for m in modules for table in (vars(m), m._parameters, m._buffers)]
    before, has_gradients = [dict(table) for table in tables], torch.is_grad_enabled()
    try:
        yield
    except KeyboardInterrupt:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)
        torch.set_grad_enabled(has_gradients)
        raise


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run ``model`` with no dropout and no gradients, then give each module its mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """Turn off gradients, inference mode, and autocast on the CPU and on ``device``."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
