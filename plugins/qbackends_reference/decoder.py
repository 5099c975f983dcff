"""The reference decoder: what a step computes, in plain torch. Conformance holds the others to it.

It takes one token at a time, so no batch or chunk can change a bit. It is far too slow to serve.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from qbackends.decode import Block, Decoder, KeyValues, Mlp, Norm, Part, Run

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True, eq=False)
class _Tensors(KeyValues):
    """For each block, the keys and the values: [2, kv_heads, tokens, width]."""

    blocks: Sequence[Tensor]

    def read(self, block: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        keys, values = self.blocks[block][:, :, start:stop].clone()
        return keys, values


class ReferenceDecoder(Decoder):
    """Computes in float32 around each layer's own kernel, and caches in the model's dtype."""

    name = "reference"
    automatic = False

    def step(
        self, runs: Sequence[Run], logits: bool
    ) -> tuple[list[KeyValues], Tensor, Tensor | None]:
        spec, pasts, kept = self.spec, list[KeyValues](), []
        for run in runs:
            empty = run.x.new_empty(2, spec.kv_heads, 0, spec.head_width)
            caches = [
                torch.stack(run.past.read(index, 0, run.cached)) if run.past else empty
                for index in range(len(spec.blocks))
            ]
            for row, x in enumerate(run.x):
                angles = (run.position + row) * run.rotary[:, :-1]
                turns = torch.stack([angles.cos(), angles.sin()], dim=1) * run.rotary[:, -1:, None]
                for index, block in enumerate(spec.blocks):
                    x, caches[index] = self.block(block, x, caches[index], turns)
                if row >= len(run.x) - run.kept:
                    kept.append(self.norm(spec.norm, x))
            pasts.append(_Tensors(caches))
        hidden = torch.stack(kept) if kept else runs[0].x[:0].clone()
        if not logits:
            return pasts, hidden, None
        scores = [self.project(spec.head, x.to(spec.dtype).float()) for x in kept]
        return pasts, hidden, torch.stack(scores) if kept else hidden

    def key_values(self, blocks: Sequence[tuple[Tensor, Tensor]], length: int) -> KeyValues:
        pairs = [torch.stack(pair).float() for pair in blocks]
        return _Tensors([functional.pad(x, (0, 0, length - x.shape[2], 0)) for x in pairs])

    def block(self, block: Block, x: Tensor, cache: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.spec.residual_scale
        mixed, cache = self.attend(block, self.norm(block.before_attention, x), cache, turns)
        middle = x + scale * self.norm(block.after_attention, self.project(block.out, mixed))
        y = self.feed_forward(
            block, self.norm(block.before_mlp, x if self.spec.is_parallel else middle)
        )
        return middle + scale * self.norm(block.after_mlp, y), cache

    def attend(
        self, block: Block, x: Tensor, cache: Tensor, turns: Tensor
    ) -> tuple[Tensor, Tensor]:
        spec = self.spec
        heads = self.project(block.qkv, x).view(-1, spec.head_width)
        if spec.interleaves_qkv:
            q, k, v = heads[0::3], heads[1::3], heads[2::3]
        else:
            q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads])
        q, k = self.norm(block.query_norm, q), self.norm(block.key_norm, k)
        if block.rotary is not None:
            q, k = self.rotate(q, *turns[block.rotary]), self.rotate(k, *turns[block.rotary])
        cache = torch.cat([cache, torch.stack([k, v]).to(spec.dtype).float()[:, :, None]], dim=2)
        keys, values = cache[:, :, -(block.window or 0) :]
        scores = q.view(spec.kv_heads, -1, spec.head_width) @ keys.mT * block.scaling
        if spec.attention_cap:
            scores = spec.attention_cap * torch.tanh(scores / spec.attention_cap)
        return (scores.softmax(dim=-1) @ values).flatten(), cache

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half, y = len(cos), x.clone()
        low, high = slice(0, half), slice(half, 2 * half)
        if self.spec.rotates_neighbours:
            low, high = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
        y[:, low] = x[:, low] * cos - x[:, high] * sin
        y[:, high] = x[:, high] * cos + x[:, low] * sin
        return y

    def feed_forward(self, block: Block, x: Tensor) -> Tensor:
        if not block.router:
            return self.mlp(block.mlps[0], x)
        weights, experts = self.project(block.router, x).softmax(0).topk(self.spec.active_experts)
        if self.spec.normalizes_experts:
            weights = weights / weights.sum()
        return weights @ torch.stack([self.mlp(block.mlps[index], x) for index in experts.tolist()])

    def mlp(self, mlp: Mlp, x: Tensor) -> Tensor:
        gates, *values = self.project(mlp.up, x).view(-1, mlp.down[0].shape[1])
        y = _ACTIVATIONS[self.spec.activation](gates)
        return self.project(mlp.down, y * values[0] if values else y)

    def norm(self, norm: Norm | None, x: Tensor) -> Tensor:
        if norm is None:
            return x
        x = x - x.mean(dim=-1, keepdim=True) if norm.is_centered else x
        y = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps)
        return y * (norm.offset + norm.weight.float()) + (0 if norm.bias is None else norm.bias)

    def project(self, parts: Sequence[Part], x: Tensor) -> Tensor:
        results = []
        for part in parts:
            matrix, row = part.matrix, x if part.perm is None else x[part.perm]
            if isinstance(matrix, Tensor):
                y = matrix.float() @ row
            else:
                dtype = torch.float32 if matrix.mixed_dtypes else matrix.spec.dtype
                y = matrix.matmul(row[None].to(dtype).contiguous())[0].float()
            results.append(y if part.bias is None else y + part.bias)
        return torch.cat(results)
