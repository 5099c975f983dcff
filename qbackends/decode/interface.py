"""What a decoder plugin is given, and what it implements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..interface import QuantLinear


@dataclass(frozen=True, eq=False)
class Part:
    """A linear layer: ``matrix`` is its kernel, or its float weight [out, in].

    With act-order, the kernel takes ``x[:, perm]``. A projection is a tuple of parts that read one
    input, with their outputs side by side.
    """

    matrix: QuantLinear | Tensor
    bias: Tensor | None = None
    perm: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and the inputs."""
        if isinstance(self.matrix, Tensor):
            return self.matrix.shape[0], self.matrix.shape[1]
        return self.matrix.spec.out_features, self.matrix.spec.in_features


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm that multiplies by ``offset + weight``, or a layer norm if it is centered."""

    weight: Tensor
    eps: float
    offset: float = 0
    bias: Tensor | None = None
    is_centered: bool = False


@dataclass(frozen=True, eq=False)
class Mlp:
    """``down(activation(up(x)))``. If ``up`` is twice as wide, it gives gates and then values."""

    up: tuple[Part, ...]
    down: tuple[Part, ...]


@dataclass(frozen=True, eq=False)
class Block:
    """One transformer block. A norm ``after`` a branch comes before the residual is added."""

    before_attention: Norm
    qkv: tuple[Part, ...]
    out: tuple[Part, ...]
    scaling: float
    """The factor of the attention scores."""
    window: int | None
    """How many tokens a query sees, its own included."""
    rotary: int | None
    """Which row of ``Run.rotary`` rotates the queries and keys."""
    before_mlp: Norm
    mlps: tuple[Mlp, ...]
    router: tuple[Part, ...] = ()
    """It gives a logit for each of ``mlps``, which are then experts."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    after_attention: Norm | None = None
    after_mlp: Norm | None = None


@dataclass(frozen=True, eq=False)
class DecoderSpec:
    """A decoder-only transformer after its embedding. The tensors are the model's own."""

    blocks: tuple[Block, ...]
    norm: Norm
    head: tuple[Part, ...]
    """Empty if no step will be asked for logits."""
    dtype: torch.dtype
    """The model's dtype. Keys and values, and the head's input, must be values that it can hold."""
    heads: int
    kv_heads: int
    head_width: int
    rotary_tables: int
    rotary_width: int
    """How much of a head is rotated, from its start."""
    activation: str
    """One of "silu", "gelu", "gelu_tanh" and "relu"."""
    rotates_neighbours: bool = False
    """Element 2i turns with 2i + 1, not element i with i + rotary_width / 2."""
    interleaves_qkv: bool = False
    """``qkv`` gives a query, key and value for each head, not all the queries first."""
    is_parallel: bool = False
    """The MLP reads the block's input, not the sum after attention."""
    attention_cap: float = 0
    """Unless it is 0, scores become ``cap * tanh(score / cap)``."""
    residual_scale: float = 1
    active_experts: int = 0
    """How many experts a token takes, weighted by the softmax of all the router's logits."""
    normalizes_experts: bool = False
    """The weights of the experts that a token takes are scaled to add up to 1."""

    def parts(self) -> Iterator[Part]:
        """Every linear layer."""
        for block in self.blocks:
            yield from block.qkv + block.out + block.router
            for mlp in block.mlps:
                yield from mlp.up + mlp.down
        yield from self.head


class KeyValues:
    """One sequence's cached keys and values. It never changes: a step gives a new one.

    So a crop, a copy and a beam are all just further runs from the same value. It should not refer
    to the decoder or its weights, which it may outlive.
    """

    def read(self, block: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """New float32 keys and values [kv_heads, stop - start, head_width]."""
        raise NotImplementedError


class Run(NamedTuple):
    """The next tokens of one sequence."""

    x: Tensor
    """Their embeddings: contiguous float32 [rows, hidden], with at least one row."""
    past: KeyValues | None
    cached: int
    """How many of the first tokens of ``past`` come before these. It may hold more."""
    position: int
    """The first token's position, for rotation alone."""
    rotary: Tensor
    """Contiguous float32 [rotary_tables, rotary_width / 2 + 1]: the frequencies, and then a factor
    for the cosines and sines."""
    kept: int
    """For how many of the last rows a result is wanted."""
    keeps_past: bool = True
    """If False, a block with a window need keep only what the next token will see."""


class Decoder:
    """Runs steps of one model. The core never runs two steps of one decoder at once.

    A row's result must have the same bits whatever other runs share its step, however its sequence
    was cut into runs, and on any number of threads.
    """

    name: ClassVar[str]
    """The name of the backend whose models it is offered."""
    automatic: ClassVar[bool] = True
    """False for a decoder that only conformance runs."""

    @classmethod
    def decline(cls, spec: DecoderSpec) -> str | None:
        """Why this decoder cannot serve ``spec``; None to accept."""
        return None

    def __init__(self, spec: DecoderSpec) -> None:
        self.spec = spec

    def step(
        self, runs: Sequence[Run], logits: bool
    ) -> tuple[list[KeyValues], Tensor, Tensor | None]:
        """Each run's new cache; then for the kept rows of all the runs in order, in new float32,
        the output of the last norm and, if ``logits`` is set, that of the head."""
        raise NotImplementedError

    def key_values(self, blocks: Sequence[tuple[Tensor, Tensor]], length: int) -> KeyValues:
        """A cache of ``length`` tokens, from each block's keys and values [kv_heads, n, width].

        They are the last n tokens, which for a block with a window may be fewer than all. This may
        be called during a step, from another thread.
        """
        raise NotImplementedError
