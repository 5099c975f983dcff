"""A ``DecoderSpec`` as the C structs of csrc/decoder.h, checked so that C stays in bounds."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import Structure, addressof, c_char, c_double, c_int64, c_void_p, sizeof
from typing import Any

import torch
from torch import Tensor

from qbackends.decode import Block, DecoderSpec, Mlp, Norm, Part

from .layout import DTYPES, SHAPE
from .linear import CpuLinear
from .pages import Geometry

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
MAX_WIDTH = 512
_NORMS = "before_attention query_norm key_norm after_attention before_mlp after_mlp"


def _struct(*groups: tuple[Any, str]) -> Any:
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (Structure,), {"_fields_": fields})


_Vector = _struct((c_void_p, "data"), (c_int64, "dtype"))
_Norm = _struct((_Vector, "weight bias"), (c_int64, "is_centered"), (c_double, "eps offset"))
_Shape = _struct((c_char * SHAPE.size, "bytes"))
_Part = _struct((_Shape, "shape"), (c_void_p, "data order"), (_Vector, "bias"))
_Projection = _struct((c_void_p, "parts"), (c_int64, "count outputs"))
_Mlp = _struct((_Projection, "up down"))
_Layer = _struct(
    (_Norm, _NORMS),
    (_Projection, "qkv out router"),
    (c_void_p, "mlps"),
    (c_int64, "window rotary pages page_offset"),
    (c_double, "scaling"),
)
_Model = _struct(
    (c_void_p, "layers"),
    (c_int64, "depth dtype hidden heads kv_heads width widest_mlp"),
    (c_int64, "rotary_tables rotary_width rotates_neighbours interleaves_qkv"),
    (c_int64, "activation is_parallel active_experts normalizes_experts"),
    (c_double, "attention_cap residual_scale"),
    (_Norm, "norm"),
    (_Projection, "head"),
)
RunStruct = _struct((c_int64, "rows kept cached position"), (c_void_p, "pages rotary"))
STRUCT_BYTES = sum(map(sizeof, (_Part, _Layer, _Model, RunStruct)))


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


class Model:
    """The struct at ``address``, and all that it points to. Raises ValueError to decline."""

    def __init__(self, spec: DecoderSpec) -> None:
        self.spec, self.geometry, self.hidden = spec, Geometry.of(spec), len(spec.norm.weight)
        self.isa, self.widest_mlp = 0, 0
        self._alive: list[Any] = []
        self._tensors: list[Tensor] = []
        _require(spec.activation in ACTIVATIONS, f"it has no {spec.activation}")
        _require(spec.head_width <= MAX_WIDTH, f"its heads are wider than {MAX_WIDTH}")
        _require(spec.kv_heads > 0 and spec.heads % spec.kv_heads == 0, "its heads are uneven")
        _require(spec.rotary_width <= spec.head_width, "it rotates more than a head")
        layers = self._array(_Layer, [self._layer(*pair) for pair in enumerate(spec.blocks)])
        head = self._projection(spec.head, self.hidden)
        model = _Model(
            *(layers, len(spec.blocks), DTYPES[spec.dtype], self.hidden),
            *(spec.heads, spec.kv_heads, spec.head_width, self.widest_mlp),
            *(spec.rotary_tables, spec.rotary_width, spec.rotates_neighbours, spec.interleaves_qkv),
            ACTIVATIONS.index(spec.activation),
            *(spec.is_parallel, spec.active_experts, spec.normalizes_experts),
            *(spec.attention_cap, spec.residual_scale, self._norm(spec.norm, self.hidden), head),
        )
        self.address, self.vocabulary = self._array(_Model, [model]), head.outputs
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def has_moved(self) -> bool:
        """Whether a tensor has other memory now, as after ``share_memory_``."""
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses

    def _array(self, kind: Any, items: Sequence[Any]) -> int:
        self._alive.append(array := (kind * len(items))(*items))
        return addressof(array)

    def _address(self, tensor: Tensor, shape: Sequence[int], dtypes: Any = DTYPES) -> int:
        _require(tensor.is_cpu and tensor.dtype in dtypes, f"a tensor is {tensor.type()}")
        _require(tensor.is_contiguous() and not tensor.is_neg(), "a tensor is not contiguous")
        _require(tensor.shape == tuple(shape), "the sizes of its layers do not fit together")
        self._tensors.append(tensor := tensor.detach())
        return tensor.data_ptr()

    def _vector(self, tensor: Tensor | None, width: int) -> Any:
        if tensor is None:
            return _Vector()
        return _Vector(self._address(tensor, [width]), DTYPES[tensor.dtype])

    def _norm(self, norm: Norm | None, width: int) -> Any:
        if norm is None:
            return _Norm()
        weight, bias = self._vector(norm.weight, width), self._vector(norm.bias, width)
        return _Norm(weight, bias, norm.is_centered, norm.eps, norm.offset)

    def _part(self, part: Part, inputs: int) -> Any:
        matrix, outputs, order = part.matrix, part.shape[0], None
        _require(part.shape[1] == inputs, "the sizes of its layers do not fit together")
        if isinstance(matrix, Tensor):
            data = self._address(matrix, part.shape)
            shape = SHAPE.pack(inputs, outputs, 0, 0, DTYPES[matrix.dtype], *[0] * 26)
        elif isinstance(matrix, CpuLinear) and matrix.is_unchanged():
            data = self._address(matrix.packed, matrix._layout.size(), [torch.uint8])
            shape, self.isa = matrix._call[0], max(self.isa, matrix._call[1])
        else:
            raise ValueError(f"a layer is on {matrix.name}, or has a matmul of its own")
        if part.perm is not None:
            perm = part.perm.to(torch.int64, copy=True)
            _require(0 <= perm.min() <= perm.max() < inputs, "a permutation is out of range")
            order = self._address(perm, [inputs], [torch.int64])
        return _Part(_Shape.from_buffer_copy(shape), data, order, self._vector(part.bias, outputs))

    def _projection(self, parts: Sequence[Part], inputs: int, *widths: int) -> Any:
        """``widths`` are the numbers of outputs that it may have, if that matters."""
        outputs = sum(part.shape[0] for part in parts)
        _require(outputs in (widths or [outputs]), "the sizes of its layers do not fit together")
        array = self._array(_Part, [self._part(part, inputs) for part in parts])
        return _Projection(array, len(parts), outputs)

    def _mlp(self, mlp: Mlp) -> Any:
        width = mlp.down[0].shape[1]
        self.widest_mlp = max(self.widest_mlp, width)
        up = self._projection(mlp.up, self.hidden, width, 2 * width)
        return _Mlp(up, self._projection(mlp.down, width, self.hidden))

    def _layer(self, index: int, block: Block) -> Any:
        spec, hidden, width = self.spec, self.hidden, self.spec.head_width
        experts = len(block.mlps) if block.router else 0
        _require(not experts or 0 < spec.active_experts <= experts, "it has too few experts")
        _require(block.window is None or block.window > 0, "it has an empty window")
        _require(block.rotary in (None, *range(spec.rotary_tables)), "it lacks a rotary table")
        norms = [
            self._norm(getattr(block, name), width if name.endswith("_norm") else hidden)
            for name in _NORMS.split()
        ]
        pages, slot = self.geometry.places[index]
        return _Layer(
            *norms,
            self._projection(block.qkv, hidden, (spec.heads + 2 * spec.kv_heads) * width),
            self._projection(block.out, spec.heads * width, hidden),
            self._projection(block.router, hidden, experts),
            self._array(_Mlp, [self._mlp(mlp) for mlp in block.mlps]),
            *(block.window or 0, -1 if block.rotary is None else block.rotary),
            *(pages, slot * spec.kv_heads * self.geometry.head_bytes, block.scaling),
        )
