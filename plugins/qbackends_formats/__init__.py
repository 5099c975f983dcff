"""The checkpoint formats of other tools, one to a file."""

import qbackends
from qbackends.formats import Format

from .autoround import AutoRound
from .awq import AWQ
from .bitsandbytes import BitsAndBytes
from .chatglm import ChatGLM
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import GPTQ
from .mlx import Mlx
from .modelopt import ModelOpt
from .mxfp4 import Mxfp4


@qbackends.hookimpl
def qbackends_formats() -> list[type[Format]]:
    """A checkpoint with no label gets the first of these whose tensors it has."""
    return [
        *(CompressedTensors, GPTQ, AWQ, ModelOpt, Fp8),
        *(Mxfp4, Mlx, ChatGLM, BitsAndBytes, AutoRound),
    ]
