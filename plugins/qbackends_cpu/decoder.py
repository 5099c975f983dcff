"""The ``cpu`` decoder: a step of the whole model in one C call."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import addressof, c_void_p
from typing import Any

import torch
from torch import Tensor

from qbackends.decode import Decoder, DecoderSpec, KeyValues, Run

from . import quota, structs
from .extension import native
from .pages import Pages


class CpuDecoder(Decoder):
    """Computes in float32, with the products of ``CpuLinear`` and a float16 cache."""

    name = "cpu"

    @classmethod
    def decline(cls, spec: DecoderSpec) -> str | None:
        if getattr(native, "STRUCT_BYTES", None) != structs.STRUCT_BYTES:
            return "its C extension is missing or was built from other sources; reinstall qbackends"
        try:
            structs.Model(spec)
        except ValueError as reason:
            return str(reason)
        return None

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec)
        self._model = structs.Model(spec)
        geometry = self._model.geometry
        self._empty = Pages(geometry, [[] for _ in geometry.windows], 0)

    def step(
        self, runs: Sequence[Run], logits: bool
    ) -> tuple[list[KeyValues], Tensor, Tensor | None]:
        if self._model.has_moved():
            self._model = structs.Model(self.spec)
        model, alive = self._model, list[Any]()
        pasts = [self._extended(run) for run in runs]
        array = (structs.RunStruct * len(runs))()
        for index, (run, past) in enumerate(zip(runs, pasts, strict=True)):
            lists = [_pointers([page and page.address for page in pages]) for pages in past.lists]
            alive += lists, (tables := _pointers(list(map(addressof, lists))))
            rows, rotary = run.x.shape[0], run.rotary.data_ptr()
            array[index] = rows, run.kept, run.cached, run.position, addressof(tables), rotary
        x = torch.cat([run.x for run in runs])  # a copy, which C overwrites
        kept = sum(run.kept for run in runs)
        hidden = x.new_empty(kept, model.hidden)
        scores = x.new_empty(kept, model.vocabulary) if logits else None
        native.decode(
            model.isa, model.address, addressof(array), len(runs), x.data_ptr(), hidden.data_ptr(),
            0 if scores is None else scores.data_ptr(),
            int(min(torch.get_num_threads(), quota.processors())),
        )  # fmt: skip
        for run, past in zip(runs, pasts, strict=True):
            if not run.keeps_past:
                past.drop_unseen()
        return list(pasts), hidden, scores

    def _extended(self, run: Run) -> Pages:
        spec, past = self.spec, run.past or self._empty
        x, rotary = run.x, run.rotary
        if not (
            isinstance(past, Pages)
            and past.geometry == self._empty.geometry
            and x.dtype is rotary.dtype is torch.float32
            and x.is_cpu
            and rotary.is_cpu
            and rotary.is_contiguous()
            and rotary.shape == (spec.rotary_tables, spec.rotary_width // 2 + 1)
            and x.shape[1:] == (self._model.hidden,)
            and 0 <= run.kept <= x.shape[0] > 0 <= run.cached
        ):
            raise ValueError("The run does not fit this decoder.")
        return past.extended(run.cached, x.shape[0])

    def key_values(self, blocks: Sequence[tuple[Tensor, Tensor]], length: int) -> KeyValues:
        return Pages.of(self._empty.geometry, blocks, length)


def _pointers(addresses: Sequence[Any]) -> Any:
    return (c_void_p * len(addresses))(*addresses)
