"""Measure how much each weight matters to a model's output, with a backward pass.

The pass starts from noise whose covariance is the Hessian of the loss in the outputs: of the KL
divergence for a language model, and of the relative squared error for any other. The mean square of
a weight's gradient is then the loss that its squared error causes. That matrix is kept as the
product of its row sums and its column sums.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from ..errors import CalibrationError
from ..methods import hessian
from ..methods.allocation import Sensitivity
from ..model.plan import find_heads, module_names
from ..process import release_memory
from ..progress import track
from ..weight import row_blocks
from . import blocks, temporary
from .data.batches import Batch

_BLOCK = 128
"""GPTQ's gain is estimated among this many inputs at a time. Whole Hessians would not all fit."""
_INPUT_BLOCK = 32
"""Below 8 bits, CPU kernels round their inputs to 8 bits, with a scale for this many values."""


class _Sums:
    """For one module, sums over tokens of its squared inputs times its squared gradients."""

    def __init__(self, for_gptq: bool) -> None:
        self.for_gptq, self.tokens = for_gptq, 0
        self.rows: Any = 0
        self.columns: Any = 0
        self.grams: Any = 0
        self.rounding: Any = 0

    def add_layer(self, x: Tensor, grad: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1]).to(grad.device, torch.float32)
        grad, sizes, importance = (
            grad.reshape(-1, grad.shape[-1]),
            x.square().sum(1),
            x.new_empty(len(x)),
        )
        for some in row_blocks(len(grad), grad.shape[1], grad.device):  # a head's gradient is large
            squares = grad[some].float().square()
            importance[some] = squares.sum(1)
            self.rows += (sizes[some] @ squares).cpu()
        weighted = x * importance.sqrt()[:, None]
        self.tokens += len(x)
        self.columns += weighted.square().sum(0).cpu()
        if self.for_gptq:
            parts = torch.unflatten(pad(weighted, (0, -x.shape[1] % _BLOCK)), 1, (-1, _BLOCK))
            self.grams += (parts.permute(1, 2, 0) @ parts.transpose(0, 1)).cpu()

    def add_input(self, x: Tensor, grad: Tensor) -> None:
        """``grad`` is the input's own gradient, through this layer alone."""
        x, grad = (t.reshape(-1, t.shape[-1]).to(grad.device, torch.float32) for t in (x, grad))
        parts = torch.unflatten(pad(x, (0, -x.shape[1] % _INPUT_BLOCK)), 1, (-1, _INPUT_BLOCK))
        steps = parts.abs().amax(2, keepdim=True) / 127
        errors = ((parts / steps).nan_to_num_(0).round_() * steps - parts).flatten(1)
        self.rounding += (errors[:, : x.shape[1]] * grad).sum(1).square().sum().cpu()

    def add_table(self, table: nn.Module, gain: Tensor, ids: Tensor, grad: Tensor) -> None:
        squares = (grad.reshape(-1, grad.shape[-1]).float() * gain).square().cpu()
        self.tokens += len(squares)
        self.rows += ids.flatten().cpu().bincount(squares.sum(1), table.num_embeddings)  # type: ignore[arg-type]
        self.columns += squares.sum(0)

    def result(self) -> Sensitivity | None:
        """None if nothing that the module computed reached the output."""
        if not self.tokens or float(self.rows.sum()) == 0:
            return None
        if not (self.rows.isfinite().all() and self.columns.isfinite().all()):
            raise CalibrationError(
                "The model's gradients hold NaN or inf, so nothing was quantized. If it overflows "
                "in float16, load it in bfloat16 or float32; otherwise check the data for them."
            )
        # An input that this data leaves idle may not be idle in use.
        columns = self.columns + hessian.DAMPING * self.columns[
            self.columns > 0
        ].median().nan_to_num(0)
        if isinstance(self.grams, Tensor):
            factored = [hessian.factor(gram, self.tokens) for gram in self.grams]
            columns = torch.cat([hessian.costs(h) * h.unit for h in factored])[: len(columns)]
        return Sensitivity(self.rows.double() / self.rows.sum(), columns, float(self.rounding))


class _Tap(torch.autograd.Function):
    """Passes ``y`` on, and shows ``record`` a module's input ``x`` with the gradient of ``y``."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, anchor: Tensor, record: Any) -> Tensor:
        ctx.record = record
        ctx.save_for_backward(x)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.record(*ctx.saved_tensors, grads[0])
        return grads[0], None, None, None


def measure(
    model: nn.Module,
    layers: Sequence[nn.Module],
    tables: Sequence[nn.Module],
    batches: Sequence[Batch],
    device: torch.device,
    for_gptq: bool,
) -> dict[nn.Module, Sensitivity]:
    """The sensitivity of each linear layer and embedding that the output depends on.

    With ``for_gptq``, a layer's columns count only the error that GPTQ cannot compensate for.
    """
    sums = {module: _Sums(for_gptq) for module in (*layers, *tables)}
    # Every tap depends on this, so a backward pass to it visits them and touches no parameter.
    anchor = torch.zeros((), device="cpu", requires_grad=True)

    def call_layer(layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        x: Any = blocks.first_tensor((args, kwargs))
        own = _Tap.apply(x, x.detach(), anchor, sums[layer].add_input)  # type: ignore[no-untyped-call]
        args = tuple(own if value is x else value for value in args)
        kwargs = {name: own if value is x else value for name, value in kwargs.items()}
        return _Tap.apply(forward(*args, **kwargs), x.detach(), anchor, sums[layer].add_layer)  # type: ignore[no-untyped-call]

    def call_table(table: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        y, ids = forward(*args, **kwargs), (*args, *kwargs.values())[0]
        is_lookup = isinstance(ids, Tensor) and ids.shape == y.shape[:-1] and ids.numel()
        if not is_lookup or ids.is_floating_point() or int(ids.max()) >= table.num_embeddings:
            return y  # a subclass that works out its own rows, such as positions
        rows = table.weight.detach()[ids.to(table.weight.device)]
        gain = y.detach().float().norm() / rows.float().norm()  # some families scale their rows
        record = partial(sums[table].add_table, table, gain.nan_to_num(1))
        return _Tap.apply(y, ids, anchor, record)  # type: ignore[no-untyped-call]

    generator, has_head = torch.Generator().manual_seed(0), bool(find_heads(module_names(model)))
    with (
        temporary.intercepted(layers, call_layer),
        temporary.intercepted(tables, call_table),
        temporary.intercepted(list(blocks.find(model, set(layers))), _recomputed),
        torch.enable_grad(),
    ):
        for batch in track(batches, "Measuring sensitivity", "batch"):
            with batch.blamed(
                "A size needs a forward and a backward pass, and the model fails on a batch",
                "Give calibration data that its forward accepts, or a scheme instead of a size.",
            ):
                _backward(batch.run(model, device), batch, has_head, anchor, generator)
    return {module: found for module, total in sums.items() if (found := total.result())}


def _recomputed(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a block again for its backward pass, so that only one block's activations are held."""

    def call(*inputs: Any) -> Any:
        release_memory()
        return forward(*inputs, **kwargs)

    return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)


def _backward(
    result: Any, batch: Batch, has_head: bool, anchor: Tensor, generator: torch.Generator
) -> None:
    logits = getattr(result, "logits", None) if has_head else None
    outputs = [y for y in blocks.tensors(result if logits is None else logits) if y.requires_grad]
    noises = []
    for y in map(Tensor.detach, outputs):
        signs = torch.empty(y.shape, dtype=torch.int8, device="cpu").random_(2, generator=generator)
        noise = signs.to(y.device, torch.float32).mul_(2).sub_(1)
        if logits is None:
            noise *= (batch.tokens**0.5 / y.float().norm()).nan_to_num(0, 0)
        else:
            # Its covariance is diag(p) - ppᵀ, as with sampled labels, but it varies far less.
            rows, scores = noise.view(-1, y.shape[-1]), y.reshape(-1, y.shape[-1])
            for some in row_blocks(len(rows), rows.shape[1], y.device):
                chances = scores[some].float().softmax(1)
                part = rows[some].mul_(chances.sqrt())
                part.sub_(chances.mul_(part.sum(1, keepdim=True)))
        if y.ndim and (real := batch.real_rows(y)) is not None:
            noise *= real.view(*y.shape[:-1], 1).to(noise.device)
        noises.append(noise.to(y.dtype))
    if outputs:
        torch.autograd.backward(outputs, noises, inputs=[anchor])
