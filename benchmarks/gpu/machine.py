"""Where the tests run: on the first card, or in a rehearsal on the CPU."""

import gc
import os

import torch

REHEARSAL = bool(os.environ.get("QBACKENDS_REHEARSAL"))
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")
BACKEND = "cpu" if REHEARSAL else "triton"
"""The backend that automatic choice must come to."""


def card() -> str:
    return "the CPU" if REHEARSAL else torch.cuda.get_device_name(DEVICE)


def wait() -> None:
    if not REHEARSAL:
        torch.cuda.synchronize()


def release() -> None:
    """Hand unused memory back to the card, which other processes share."""
    gc.collect()
    torch.cuda.empty_cache()
