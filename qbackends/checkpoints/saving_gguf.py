"""Write a model as one GGUF file, exactly, with its tokenizer and chat template."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, Error, UsageError
from ..formats.ggml_blocks import KEPT, TYPES
from ..formats.gguf import type_for
from ..integrations.pretrained import is_pretrained
from ..model.plan import REMARK
from ..nn.embedding import Embedding
from ..nn.experts import Experts, is_experts
from ..nn.linear import Linear
from ..weight import QuantWeight, fits, restate
from .config import make_config
from .containers.gguf import settings, vocabulary, writing
from .containers.gguf.header import Metadata, TensorInfo
from .containers.gguf.names import Names
from .containers.gguf.reading import FLOAT_TYPES, GgufFile, is_gguf, stored_entry
from .tokenizer import note_origin, origin_file, tokenizer_of

_ARITHMETIC = (
    *("hidden_act", "hidden_activation", "activation_function", "attention_bias", "mlp_bias"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("norm_topk_prob", "mlp_only_layers", "decoder_sparse_step", "use_bidirectional_attention"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "add_cross_attention"),
)
"""The settings that change a model's results, and that GGUF may have no place for."""
_SAME_GELU = ("gelu_pytorch_tanh", "gelu_new")
_ALWAYS_WIDE = ("ffn_gate_inp.weight", "position_embd.weight")


class _Matrix(NamedTuple):
    """Some rows of a layer or a parameter, which are read only when they are written."""

    source: Linear | Tensor
    rows: slice = slice(None)

    def read(self) -> QuantWeight | Tensor:
        if isinstance(self.source, Linear):
            return self.source.unpack().select(self.rows).to("cpu")
        return self.source.detach()[self.rows].cpu()


def file_for(path: Path) -> Path:
    """The file that ``path`` stands for, which may be a folder."""
    return path if is_gguf(path) else path / "model.gguf"


def save(model: Any, file: Path, tokenizer: Any) -> None:
    """Raises a bare cause if GGUF cannot hold the model. Its layers have been accepted already."""
    if not is_pretrained(model) or model.get_output_embeddings() is None:
        raise CheckpointError("it is not a causal language model of transformers")
    source = origin_file(model)
    stored = {} if source is None else {info.name: info for info in source.header.tensors}
    is_float = all(info.type in FLOAT_TYPES for info in stored.values())
    is_in_place = source is not None and file.exists() and file.samefile(source.location)
    if is_in_place and is_float:
        raise UsageError(f"Saving to {file} would replace the float model. Give another file.")
    values, rotary = settings.from_config(model.config)
    architecture = values["general.architecture"]
    names = Names(architecture, values.get(f"{architecture}.attention.key_length", 0))
    tensors = [
        _tensor(key, parts, names, stored.get(key))
        for key, parts in _by_gguf_name(model, names).items()
    ]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    if architecture == "gemma2" and "output.weight" in shapes:
        raise CheckpointError("llama.cpp ties Gemma 2's head to its embedding, and this one is not")
    _check_settings(model.config, Metadata(file, values), shapes, rotary)
    if source is not None:  # computing them again could change their last bits
        old = source.rotary_tensors()
        rotary |= {k: old[k] for k in rotary.keys() & old.keys() if _close(old[k], rotary[k])}
    tensors += [
        writing.Stored(name, tuple(t.shape), "F32", partial(list, [t]))
        for name, t in rotary.items()
    ]
    metadata = _description(model, source, tensors, tokenizer, file) | values
    writing.write(file, metadata, {} if source is None else source.header.types, tensors)
    if is_in_place:
        note_origin(model, file)


def _description(
    model: Any, source: GgufFile | None, tensors: list[writing.Stored], tokenizer: Any, file: Path
) -> dict[str, Any]:
    """The tokenizer's settings, and whatever still holds of what ``source`` says about itself."""
    old = {} if source is None else source.header.values
    kept = {k: v for k, v in old.items() if k.startswith("general.") and k != "general.alignment"}
    if source and {(t.name, t.type) for t in tensors} != {
        (t.name, t.type) for t in source.header.tensors
    }:
        kept.pop("general.file_type", None)
    rows = next(tensor.shape[0] for tensor in tensors if tensor.name == "token_embd.weight")
    if tokenizer is None and len(old.get("tokenizer.ggml.tokens", ())) == rows:
        kept |= {key: value for key, value in old.items() if key.startswith("tokenizer.")}
    else:
        kept.pop("general.name", None)  # llama.cpp's tokenizer depends on it
        kept |= vocabulary.from_tokenizer(tokenizer or _own_tokenizer(model), rows, file)
    ends = model.generation_config.eos_token_id
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
    return kept | vocabulary.end_settings([end for end in ends if 0 <= end < rows], kept, file)


def _own_tokenizer(model: Any) -> Any:
    try:
        return tokenizer_of(model)
    except Error as error:
        raise CheckpointError(f"the file needs a tokenizer, and {error}. Pass tokenizer=") from None


def _close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(
        one.float(), other.float(), rtol=1e-5, atol=0
    )


def _check_settings(config: Any, metadata: Metadata, shapes: Any, rotary: Any) -> None:
    """Refuse a config that a reader of the file would not get back."""
    back = make_config(settings.to_config(metadata, shapes, rotary), metadata.file)
    for name in _ARITHMETIC:
        ours, theirs = (getattr(each, name, None) or None for each in (config, back))
        if ours != theirs and not (ours in _SAME_GELU and theirs in _SAME_GELU):
            raise CheckpointError(f"its '{name}' is {ours!r}, and GGUF implies {theirs!r}")
    if _windows(config) != _windows(back):
        raise CheckpointError("GGUF has no place for its sliding window")
    if not all(map(_close, _rotations(config), _rotations(back))):
        raise CheckpointError(
            f"GGUF has no place for its rotary settings, {config.rope_parameters}"
        )


def _windows(config: Any) -> list[int]:
    """How many tokens each block sees."""
    longest = config.max_position_embeddings
    window = min(getattr(config, "sliding_window", None) or longest, longest)
    kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    return [window if "sliding" in kind else longest for kind in kinds]


def _rotations(config: Any) -> Iterator[Tensor]:
    """Its rotary frequencies, and their factor, for short and for very long sequences."""
    from transformers import ROPE_INIT_FUNCTIONS

    rope = getattr(config, "rope_parameters", None) or {}
    for layer_type in sorted(rope) if "full_attention" in rope else [None] * bool(rope):
        own = rope[layer_type] if layer_type else rope
        for length in (1, 2 * config.max_position_embeddings):
            if own["rope_type"] == "default":
                yield torch.tensor([own["rope_theta"], own.get("partial_rotary_factor", 1)])
                continue
            compute: Any = ROPE_INIT_FUNCTIONS[own["rope_type"]]
            found, factor = compute(config, "cpu", seq_len=length, layer_type=layer_type)
            yield torch.cat([found, found.new_tensor([factor])])


def _by_gguf_name(model: Any, names: Names) -> dict[str, list[_Matrix]]:
    """Each tensor of the file, as one matrix or as one for each expert."""
    found: dict[str, list[_Matrix]] = {}
    for key, matrix in _matrices(model):
        name = names.in_gguf(re.sub(r"(?<=\.experts\.)\d+", "*", key))
        if name is None:
            raise CheckpointError(f"GGUF has no place for '{key}'")
        found.setdefault(name, []).append(matrix)
    table, head = (found[f"{name}.weight"][0].source for name in ("token_embd", "output"))
    if table is head:
        del found["output.weight"]
    return found


def _matrices(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, _Matrix]]:
    """Everything that is stored, under transformers' names, with gates apart in experts."""
    if is_experts(module):
        module = Experts.split(module)
    own: dict[str, Any] = dict(module.named_parameters(recurse=False))
    if isinstance(module, Linear | Embedding):
        own["weight"] = module if isinstance(module, Linear) else module.head
    for name, source in own.items():
        if ".experts." in prefix and prefix.endswith("gate_up_proj."):
            half = module.out_features // 2  # type: ignore[operator]
            for part, rows in (("gate", slice(half)), ("up", slice(half, None))):
                yield prefix.replace("gate_up", part) + name, _Matrix(source, rows)
        else:
            yield prefix + name, _Matrix(source)
    for name, child in () if isinstance(module, Linear) else module.named_children():
        yield from _matrices(child, f"{prefix}{name}.")


def _tensor(
    name: str, parts: list[_Matrix], names: Names, before: TensorInfo | None
) -> writing.Stored:
    """``before`` is the tensor in the file that the model came from."""
    sources = [part.source for part in parts]
    first = sources[0]
    shape: tuple[int, ...]
    if isinstance(first, Linear) and REMARK in vars(first):
        return _copied(name, parts, names, before)
    if isinstance(first, Linear):
        shape, type_name = (first.out_features, first.in_features), _block_type(name, sources)
    else:
        shape = tuple(first.shape[::-1] if names.is_transposed(name) else first.shape)
        type_name = _float_type(name, sources, before and before.type)
    shape = (len(range(shape[0])[parts[0].rows]), *shape[1:])
    shape = (len(parts), *shape) if name.endswith("_exps.weight") else shape
    read = partial(_as_stored, name, type_name, names)
    return writing.Stored(name, shape, type_name, lambda: [read(part.read()) for part in parts])


def _copied(
    name: str, parts: list[_Matrix], names: Names, before: TensorInfo | None
) -> writing.Stored:
    """A tensor that was widened. We cannot encode its type, but its file has the bytes."""
    lost = CheckpointError(
        f"'{name}' was widened from a lattice or ternary type. It can be written only while it is "
        "unchanged, and its GGUF file is still in its place"
    )
    if before is None or before.type not in TYPES:
        raise lost

    def read() -> list[Tensor]:
        stack = stored_entry(before).read().view(len(parts), -1, before.row_bytes)
        for rows, part in zip(stack, parts, strict=True):
            order, now = names.row_order(name, len(rows)), part.read()
            then = TYPES[before.type].decode(rows if order is None else rows[order])
            if not (
                isinstance(now, QuantWeight) and torch.equal(now.dequantize(), then.dequantize())
            ):
                raise lost
        return [stack]

    return writing.Stored(name, before.shape, before.type, read)


def _block_type(name: str, layers: list[Any]) -> str:
    kinds = {type_for(layer.scheme) if isinstance(layer, Linear) else None for layer in layers}
    if (kind := kinds.pop()) is None or kinds or layers[0].in_features % kind.width:
        raise CheckpointError(f"no one GGUF type holds '{name}', which is in {layers[0].scheme}")
    return kind.name


def _float_type(name: str, tensors: list[Any], before: str | None) -> str:
    """The type that the tensor had ``before``, or else the smallest that is exact."""
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise CheckpointError(f"no one GGUF type holds '{name}', which is partly float")
    if before == "F32" or tensors[0].ndim == 1 or name.endswith(_ALWAYS_WIDE):
        return "F32"
    halves = ("BF16", "F16") if before == "BF16" else ("F16", "BF16")
    return next(
        (half for half in halves if all(fits(t, FLOAT_TYPES[half]) for t in tensors)), "F32"
    )


def _as_stored(name: str, type_name: str, names: Names, source: QuantWeight | Tensor) -> Tensor:
    """A float tensor, or rows of blocks, in GGUF's arrangement."""
    if isinstance(source, QuantWeight):
        kind = next(kind for kind in KEPT if kind.name == type_name)
        try:
            values = kind.encode(restate(source, kind.scheme))
        except CheckpointError as error:
            raise CheckpointError(
                f"in '{name}', {error}. If it was once a lattice type, start from that GGUF file; "
                "otherwise leave it float"
            ) from None
    elif bool(source.isfinite().all()):
        values = (source.T if names.is_transposed(name) else source).to(FLOAT_TYPES[type_name])
        values = values + names.shift(name) if names.shift(name) else values
    else:
        raise CheckpointError(f"'{name}' holds NaN or inf")
    order = names.row_order(name, len(values))
    return values if order is None else values[order.argsort()]
