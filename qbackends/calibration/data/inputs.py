"""Make samples that a model takes: checked against its vocabulary, and free of padding."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CalibrationError
from .batches import BATCH_TOKENS, Batch

_PER_TOKEN = ("input_ids", "position_ids", "token_type_ids")
_TEXT_INPUTS = {*_PER_TOKEN, "attention_mask", "decoder_input_ids", "decoder_attention_mask"}
_MOST_DIMENSIONS = 16
_NOT_INPUTS = {"labels", "label", "use_cache", "past_key_values", "return_dict"}


def as_tensor(value: Any) -> Tensor | None:
    """An array, or a rectangular list of numbers, as a tensor. Integers become int64."""
    if isinstance(value, Tensor):
        tensor = value.detach()
    elif _is_shallow(value) if isinstance(value, list | tuple) else hasattr(value, "__array__"):
        try:
            tensor = torch.tensor(value if isinstance(value, list | tuple) else value.tolist())
        except (TypeError, ValueError, RuntimeError, OverflowError):
            return None
    else:
        return None
    return tensor if tensor.is_floating_point() or tensor.dtype == torch.bool else tensor.long()


def _is_shallow(value: list[Any] | tuple[Any, ...]) -> bool:
    """Whether lists are nested no deeper than a tensor is. torch overflows its stack on others."""
    level = [value]
    for _ in range(_MOST_DIMENSIONS):
        inner = {id(v): v for items in level for v in items if isinstance(v, list | tuple)}
        if not (level := list(inner.values())):
            return True
    return False


class Inputs:
    """Makes samples for one model, according to its signature and its config."""

    def __init__(self, model: nn.Module, pad: int | None = None) -> None:
        self.parameters = inspect.signature(model.forward).parameters
        self.kinds = [parameter.kind for parameter in self.parameters.values()]
        config: Any = getattr(model, "config", None)
        self.config = config
        self.is_transformers = hasattr(self.config, "get_text_config")
        text = config.get_text_config() if self.is_transformers else None
        self.pad = getattr(text, "pad_token_id", None) if pad is None else pad
        self.bos = getattr(text, "bos_token_id", None)
        self.has_decoder_input = bool(getattr(self.config, "is_encoder_decoder", False))
        limit = getattr(text, "max_position_embeddings", None)
        # RoBERTa's family counts positions from 2, and so declares 514.
        self.positions = limit - 2 * (limit % 128 == 2) if limit and limit > 2 else None
        self.vocabulary = _vocabulary(model)
        self.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
        self.extras = {"use_cache": False} if hasattr(text, "use_cache") else {}

    def takes(self, record: Mapping[Any, Any]) -> bool:
        """Whether ``record`` is a set of arguments, rather than text."""
        return any(
            key == "input_ids" or (as_tensor(value) is not None and key in self.parameters)
            for key, value in record.items()
            if key not in _NOT_INPUTS
        ) or any(isinstance(value, Tensor) and value.ndim > 1 for value in record.values())

    def of_tensor(self, tensor: Tensor) -> Iterator[Batch]:
        """The samples in a tensor of token ids, or of a model's first argument."""
        if not tensor.numel():
            return
        if tensor.is_floating_point() or self.vocabulary is None or tensor.ndim > 3:
            step = max(1, BATCH_TOKENS // tensor.shape[1:-1].numel())
            for part in tensor.split(step) if tensor.ndim > 1 else [tensor]:
                yield self._whole((part,), {})
        else:
            yield from self._sequences({"input_ids": tensor})

    def of_tuple(self, values: Iterable[Any]) -> Iterator[Batch]:
        """The samples in positional arguments, less those that the model does not take."""
        first, *rest = values
        if self.is_transformers:
            mask: Any = rest[0] if rest and not first.is_floating_point() else None
            fits = isinstance(mask, Tensor) and mask.shape == first.shape
            if fits and ((mask == 0) | (mask == 1)).all():
                yield from self._sequences({"input_ids": first, "attention_mask": mask})
            else:
                yield from self.of_tensor(first)
            return
        places = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in self.kinds)
        open_ended = inspect.Parameter.VAR_POSITIONAL in self.kinds
        yield self._whole((first, *rest)[: None if open_ended else places], {})

    def of_record(self, record: Mapping[str, Any]) -> Iterator[Batch]:
        """The samples in keyword arguments, such as a tokenizer's output."""
        ids = record.get("input_ids")
        is_ragged = isinstance(ids, list) and as_tensor(ids) is None
        if is_ragged and ids and not isinstance(ids[0], int | str):
            columns = {
                k: v for k, v in record.items() if isinstance(v, list) and len(v) == len(ids)
            }
            for row in zip(*columns.values(), strict=True):  # sequences of different lengths
                yield from self.of_record(dict(zip(columns, row, strict=True)))
            return
        values = {k: v if (t := as_tensor(v)) is None else t for k, v in record.items()}
        if not self.is_transformers:
            if inspect.Parameter.VAR_KEYWORD in self.kinds:
                yield self._whole((), values)
            elif known := {k: v for k, v in values.items() if k in self.parameters}:
                yield self._whole((), known)
            else:
                yield from self._sequences(values)
            return
        if self.has_decoder_input and "decoder_input_ids" not in values and "labels" in values:
            values |= self._decoder_inputs(values["labels"])
        kept = {
            key: value
            for key, value in values.items()
            if isinstance(value, Tensor) and key not in _NOT_INPUTS
            if key in self.parameters
            or key in _TEXT_INPUTS
            or (value.is_floating_point() and value.ndim > 1)
        }
        if ids is not None and "input_ids" not in kept:
            raise _not_ids()
        shapes = {kept[key].shape for key in kept if not key.startswith("decoder_")}
        if "input_ids" in kept and kept.keys() <= _TEXT_INPUTS and len(shapes) == 1:
            yield from self._sequences(kept)
        else:
            yield self._whole((), kept)

    def _decoder_inputs(self, labels: Any) -> dict[str, Tensor]:
        """What the decoder reads in order to write ``labels``."""
        if not isinstance(labels, Tensor) or not labels.ndim or not labels.numel():
            return {}
        starts = (getattr(self.config, "decoder_start_token_id", None), self.bos, self.pad, 0)
        start = next(token for token in starts if token is not None)
        mask = (labels != -100) & (labels != self.pad)
        ids = nn.functional.pad(labels.masked_fill(~mask, start), (1, -1), value=start)
        return {"decoder_input_ids": ids, "decoder_attention_mask": mask}

    def _whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        """One sample that is passed on unsplit, with its floats in the model's dtype."""

        def cast(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            return value.to(self.dtype) if is_float else value

        if isinstance(ids := kwargs.get("input_ids"), Tensor):
            self._check(ids)
        named = {key: cast(value) for key, value in kwargs.items()}
        return Batch(tuple(map(cast, args)), named | self.extras)

    def _sequences(self, tensors: Mapping[str, Any]) -> Iterator[Batch]:
        """A sample for each row of token ids, without its padding."""
        ids = tensors.get("input_ids")
        if not isinstance(ids, Tensor) or not ids.ndim or (ids.is_floating_point() and ids.numel()):
            raise _not_ids()
        if not ids.numel():
            return
        rows = {
            key: value.reshape(value.shape[:-1].numel(), value.shape[-1])
            for key, value in tensors.items()
            if key in _TEXT_INPUTS and isinstance(value, Tensor) and value.ndim
        }
        for key, value in rows.items():
            side = rows.get("decoder_input_ids" if "decoder" in key else "input_ids", value)
            if len(value) < len(rows["input_ids"]) or value.shape[1] != side.shape[1]:
                raise CalibrationError(
                    f"{key!r} has the shape {list(tensors[key].shape)}, which does not match its "
                    "token ids. Give it a value for each of them, or remove it."
                )
        for index in range(len(rows["input_ids"])):
            row = {key: value[index] for key, value in rows.items()}
            real = self._real(row["input_ids"], row.get("attention_mask"))
            sides = {k: row[k][real].long() for k in _PER_TOKEN if k in row}
            self._check(sides["input_ids"])
            length = len(sides["input_ids"])
            step = self.positions or BATCH_TOKENS
            for start in range(0, length, step):
                piece = {key: value[None, start : start + step] for key, value in sides.items()}
                if self.has_decoder_input:
                    decoder = self._decoder_tokens(row if length <= step else {}, piece)
                    piece["decoder_input_ids"] = decoder[None, :step]
                if self.is_transformers:
                    yield Batch((), piece | self.extras, joins=True)
                else:
                    yield Batch((piece["input_ids"],), joins=True)

    def _decoder_tokens(self, row: Mapping[str, Tensor], piece: Mapping[str, Tensor]) -> Tensor:
        """The row's own decoder input, or else one that repeats what the encoder reads."""
        if "decoder_input_ids" not in row:
            row = self._decoder_inputs(piece["input_ids"][0])
        ids = row["decoder_input_ids"]
        ids = ids[self._real(ids, row.get("decoder_attention_mask"), keep=1)]
        self._check(ids)
        return ids

    def _real(self, ids: Tensor, mask: Tensor | None, keep: int = 0) -> Tensor:
        """Where ``ids`` is not padding: by the mask, or else by pad tokens at either end."""
        if mask is not None:
            real = mask != 0
        elif self.pad is None:
            return torch.ones_like(ids, dtype=torch.bool)
        else:
            text = ids != self.pad
            started = text | (self.pad == self.bos) & text.roll(-1)
            real = started.cumsum(0).bool() & text.flip(0).cumsum(0).flip(0).bool()
        real[:keep] = True  # a decoder may start with the pad token
        return real

    def _check(self, ids: Tensor) -> None:
        size = self.vocabulary
        if size is not None and len(wrong := ids[(ids < 0) | (ids >= size)]):
            raise CalibrationError(
                f"The data holds the token id {int(wrong[0])}, outside the model's vocabulary of "
                f"{size} tokens. Tokenize it with the model's own tokenizer."
            )


def _not_ids() -> CalibrationError:
    return CalibrationError(
        "'input_ids' must hold token ids: integers of shape [n, length], or in a file, a JSON list "
        "of integers. Mend that field, or remove it and give the text."
    )


def _vocabulary(model: Any) -> int | None:
    """The number of token ids that the model takes, or None if it has no embedding."""
    tables = list(model.modules())
    with suppress(AttributeError, NotImplementedError):
        tables = [model.get_input_embeddings()]
    return max((t.num_embeddings for t in tables if hasattr(t, "num_embeddings")), default=None)
