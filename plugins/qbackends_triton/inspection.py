"""Compile the kernels for a card that need not be here, and check the code that comes out.

``python -m qbackends_triton.inspection sm_90 [--full]`` prints a line for each kernel.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

import qbackends

from . import launcher, tiles
from .layout import FINE, Layout
from .tiles import CARDS, Card, Variant

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# A group size shapes the code through the width of a plane and how many planes share a scale.
# Larger groups differ from 256 only in a divisor, as 48 does from 16, and 96 from 32.
# Every group that is no multiple of 16 is like 24, and every 4-bit code book like NF4.
_GROUPS = (16, 32, 64, 128, 256, 0, 24)
_NAMED = (
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "q4_1", "q5_1", "mxfp4", "nvfp4", "fp8"),
    *("e4m3-g128", "int4-g64-offset", "int8-g64-offset", "int3-g64-offset", "int6-g64-offset"),
)
_OUTPUTS = (1, 8192, 1 << 20)  # too few to fill any card, about enough, and enough for all

_TENSOR_CORE = re.compile(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma")
_WIDE_LOAD = re.compile(r"ld\.global\S*\.v4\.b32|cp\.async\.cg\.|_load_dwordx4")
_WIDE_STORE = re.compile(r"st\.global\S*\.v4\.b32|_store_dwordx4")
_ATOMIC = re.compile(r"\b(atom|red)\.global|(global|buffer|flat)_atomic")


@dataclass(frozen=True)
class Binary:
    """A compiled kernel: its assembly, its registers, and bytes of shared and spilled memory."""

    code: str
    registers: int
    shared: int
    spilled: int


def compile_variant(variant: Variant, card: Card) -> Binary:
    if card.nvidia:
        target, read = GPUTarget("cuda", int(card.target[3:]), card.warp), _read_nvidia
    else:
        target, read = GPUTarget("hip", card.target, card.warp), _read_amd
    return read(launcher.build(variant, target, lambda compiled: read(compiled).spilled))


def _read_amd(compiled: Any) -> Binary:
    code = compiled.asm["amdgcn"]
    spilled = _number(r"\.private_segment_fixed_size:\s+(\d+)", code)
    return Binary(code, _number(r"\.vgpr_count:\s+(\d+)", code), compiled.metadata.shared, spilled)


def _read_nvidia(compiled: Any) -> Binary:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(path)]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    code = compiled.asm["ptx"]  # not SASS: CUDA 13's disassembler does not know the V100
    spilled = _number(r"STACK:(\d+)", usage) + _number(r"LOCAL:(\d+)", usage)
    return Binary(code, _number(r"REG:(\d+)", usage), compiled.metadata.shared, spilled)


def faults(variant: Variant, card: Card, binary: Binary) -> list[str]:
    """What is wrong with ``binary``, if it is meant to be ``variant`` on ``card``."""
    found = []
    if binary.shared > card.shared:
        found.append(f"needs {binary.shared} bytes of shared memory, of {card.shared}")
    if binary.spilled:
        found.append(f"spills {binary.spilled} bytes")
    if variant.kernel in ("mma", "skinny") and not _TENSOR_CORE.search(binary.code):
        found.append("uses no tensor cores")
    if variant.kernel == "skinny" and _shuffles_operands(binary.code):
        found.append("moves its operands between threads")
    if _streams(variant) and not _WIDE_LOAD.search(binary.code):
        found.append("has no 16-byte load")
    if _streams(variant) and variant.kernel == "dequantize" and not _WIDE_STORE.search(binary.code):
        found.append("has no 16-byte store")
    if variant.kernel != "gather" and _ATOMIC.search(binary.code):  # AMD's assertions use them
        found.append("uses atomics, so its results would not repeat")
    return found


def _streams(variant: Variant) -> bool:
    """Whether a thread takes 16 bytes of codes at a time, as the memory's full speed needs."""
    if variant.layout is None or variant.layout.ragged or variant.kernel == "gather":
        return False
    return variant.kernel != "skinny" or variant.layout.plane == 32


def _shuffles_operands(ptx: str) -> bool:
    """Only the sum over the warps, which follows the last product, may exchange values."""
    return bool(re.search(r"shfl\.sync|st\.shared|stmatrix", ptx.rpartition("mma.sync")[0]))


def layout_of(scheme: str) -> Layout:
    cpu = torch.device("cpu")
    return Layout.of(qbackends.LayerSpec(qbackends.Scheme.parse(scheme), 4096, 1, cpu, _DTYPES[0]))


def chosen(card: Card, full: bool) -> list[Variant]:
    """All variants, or the first of each kernel for float16 and int4 in groups of 128."""
    if not full:
        usual = tiles.variants(card, Layout(4, 128), torch.float16, _OUTPUTS[-1])
        return list({variant.kernel: variant for variant in reversed(usual)}.values())[::-1]
    layouts = [Layout(*kind) for kind in itertools.product((4, 8, 3, 2, 5, 6), _GROUPS, (0, FINE))]
    layouts += [Layout(4, group, codebook="nf4") for group in _GROUPS]
    layouts += map(layout_of, _NAMED)
    kinds = itertools.product(layouts, _DTYPES, _OUTPUTS)
    found = (variant for kind in kinds for variant in tiles.variants(card, *kind))
    return list(dict.fromkeys(found))


def _binaries(variants: list[Variant], card: Card, jobs: int) -> Iterator[Binary]:
    if jobs <= 1:
        yield from map(compile_variant, variants, itertools.repeat(card))
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(compile_variant, variants, itertools.repeat(card))


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"The compiler's report has nothing like {pattern!r}.")
    return int(match[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=CARDS)
    parser.add_argument("--full", action="store_true", help="every variant, not a sample")
    parser.add_argument("--jobs", type=int, default=1, help="compilers to run at once")
    options = parser.parse_args()
    card = CARDS[options.target]
    problems = []
    variants = chosen(card, options.full)
    for variant, binary in zip(variants, _binaries(variants, card, options.jobs), strict=True):
        print(f"{variant}: {binary.registers} registers, {binary.shared} bytes shared", flush=True)
        problems += [f"{variant} {fault}" for fault in faults(variant, card, binary)]
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
