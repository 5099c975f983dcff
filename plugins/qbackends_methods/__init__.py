"""The built-in quantization methods: rounding and GPTQ."""

import qbackends
from qbackends.methods import Method

from .gptq import Gptq
from .rounding import Rounding


@qbackends.hookimpl
def qbackends_methods() -> list[type[Method]]:
    return [Rounding, Gptq]
