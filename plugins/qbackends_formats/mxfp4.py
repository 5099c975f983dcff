"""gpt-oss's checkpoints, whose experts are stacks of MXFP4 matrices [out, in]."""

from __future__ import annotations

import re

import torch

from qbackends import QuantWeight
from qbackends.formats import Format, Settings, Shapes, Tensors, take

from . import small_floats

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)_(blocks|scales)")


class Mxfp4(Format):
    name = "mxfp4"
    marks = row_tensors = ("mxfp4_blocks", "mxfp4_scales")

    def stacks(self, stored: Shapes) -> dict[str, tuple[str, str]]:
        found = filter(None, map(_STACK.fullmatch, stored))
        return {match[0]: (match[1], f"{match[2]}.mxfp4_{match[3]}") for match in found}

    def decode(self, tensors: Tensors, settings: Settings, in_features: int | None) -> QuantWeight:
        blocks = take(tensors, "mxfp4_blocks", (torch.uint8,), None, None, 16)
        return small_floats.mxfp4({**tensors, "mxfp4_blocks": blocks.flatten(1)}, *self.marks)
