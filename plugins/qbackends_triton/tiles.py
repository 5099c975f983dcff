"""Which kernel serves a product, and with what tiles: pure functions of the shape and the card."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from .layout import E4M3, E8M0, FINE, INTEGER, OFFSETS, Layout, ceil_div

MAX_SPLITS = 16
_KIB = 1024
_THREADS = 256
_GRID_WORDS = {FINE: "float32-scales", OFFSETS: "offsets"}
_GRID_WORDS |= {INTEGER: "integer-multipliers", E8M0: "e8m0-multipliers", E4M3: "e4m3-multipliers"}


@dataclass(frozen=True)
class Card:
    """A GPU, as far as tiles depend on it.

    Attributes:
        target: "sm_90", "gfx942" and the like, or "interpreter".
        processors: its multiprocessors or compute units.
        shared: the bytes of shared memory that one program may have.
    """

    target: str
    processors: int
    shared: int

    @property
    def nvidia(self) -> bool:
        return self.target.startswith("sm_")

    @property
    def amd(self) -> bool:
        return self.target.startswith("gfx")

    @property
    def tensor_cores(self) -> bool:
        """Whether ``tl.dot`` uses them. On a V100 or a T4 it does not, and it spills."""
        return not self.nvidia or int(self.target[3:]) >= 80

    @property
    def warp(self) -> int:
        return 64 if self.target.startswith("gfx9") else 32


CARDS = {
    card.target: card
    for card in (
        Card("sm_70", 80, 96 * _KIB),  # V100
        Card("sm_75", 40, 64 * _KIB),  # T4
        Card("sm_80", 108, 163 * _KIB),  # A100
        Card("sm_86", 72, 99 * _KIB),  # A10
        Card("sm_89", 128, 99 * _KIB),  # RTX 4090
        Card("sm_90", 132, 227 * _KIB),  # H100
        Card("sm_100", 148, 227 * _KIB),  # B200
        Card("sm_120", 170, 99 * _KIB),  # RTX 5090
        Card("gfx90a", 104, 64 * _KIB),  # MI210
        Card("gfx942", 304, 64 * _KIB),  # MI300X
    )
}
INTERPRETER = Card("interpreter", 4, 99 * _KIB)


@dataclass(frozen=True)
class Variant:
    """One compiled kernel. No size of a layer or an input is part of it.

    Attributes:
        rows, outputs: the tile of the result that one program makes.
        chunks: the chunks that a program reads in one step of its loop.
        stages: the steps whose loads are under way at once, through shared memory.
        prefetch: ``skinny`` loads its inputs a step ahead, as it always does its weights.
    """

    kernel: str
    dtype: torch.dtype
    layout: Layout | None
    warps: int
    outputs: int
    rows: int = 1
    chunks: int = 1
    stages: int = 1
    prefetch: bool = False

    def constants(self, ptx: bool) -> dict[str, int | str]:
        """The values of compile-time arguments, by name. A kernel takes those that it names."""
        constants: dict[str, int | str] = {
            "ROWS": self.rows,
            "OUTPUTS": self.outputs,
            "CHUNKS": self.chunks,
            "STAGES": self.stages,
            "SPLITS": MAX_SPLITS,
            "PTX": ptx,
            "PREFETCH": self.prefetch,
        }
        if layout := self.layout:
            constants |= {"BITS": layout.bits, "GROUP": layout.group, "GRID": layout.grid}
            constants |= {"PLANE": layout.plane, "SHARE": layout.planes // layout.runs}
            levels = torch.tensor(layout.levels, dtype=self.dtype, device="cpu")
            constants["BOOK"] = bytes(levels.view(torch.uint8).tolist()).hex()
            constants |= {"BOOK": "e4m3"} if layout.codebook == "e4m3" else {}
        return constants

    def __str__(self) -> str:
        text = f"{self.kernel} {str(self.dtype).removeprefix('torch.')}"
        if layout := self.layout:
            text += f" {layout.codebook or f'int{layout.bits}'}"
            text += f"-g{layout.group}" if layout.group else "-row"
            text += "".join(f" {word}" for flag, word in _GRID_WORDS.items() if layout.grid & flag)
        return f"{text} {self.rows}x{self.outputs}, {self.warps} warps"


@dataclass(frozen=True)
class Launch:
    """A grid of ``tiles`` by ``splits`` programs, each of which loops ``steps`` times."""

    variant: Variant
    tiles: int
    splits: int
    steps: int


def fused_rows(card: Card, layout: Layout, dtype: torch.dtype) -> int:
    """The most rows to multiply straight from the codes.

    Dequantizing first moves nine times the bytes of an int4 weight. Up to here the fused kernels
    pass over the codes at most four times with tensor cores, and six times without.
    """
    if layout.ragged:
        return 0
    if _has_mma(card, layout, dtype):
        return min(128, 4 * _mma_rows(layout, dtype))
    return 6 * _gemv_rows(layout, dtype)


def fused(card: Card, layout: Layout, dtype: torch.dtype, m: int, n: int) -> Variant:
    """The kernel for ``m`` rows, up to ``fused_rows``, and ``n`` outputs."""
    tensor_cores = _has_mma(card, layout, dtype)
    if tensor_cores and m <= 16 and dtype != torch.float32 and not card.amd:
        variant = _skinny(card, layout, dtype, 8 if m <= 8 else 16, n)
    elif m <= 4 or not tensor_cores:
        variant = _gemv(card, layout, dtype, min(m if m <= 2 else 4, _gemv_rows(layout, dtype)), n)
    else:
        rows = 16 if m <= 16 else 32 if m <= 32 else 64
        variant = _mma(card, layout, dtype, min(rows, _mma_rows(layout, dtype)))
    return _widened(card, variant, n)


def dequantizer(card: Card, layout: Layout, dtype: torch.dtype, n: int) -> Variant:
    outputs = 16 if layout.ragged else 128  # a ragged layout holds a scale for each weight
    return _widened(card, Variant("dequantize", dtype, layout, _THREADS // card.warp, outputs), n)


def gatherer(card: Card, layout: Layout, n: int) -> Variant:
    return _widened(card, Variant("gather", torch.float32, layout, 128 // card.warp, outputs=8), n)


def reducer(card: Card, dtype: torch.dtype, n: int) -> Variant:
    return _widened(
        card, Variant("reduce", dtype, None, _THREADS // card.warp, outputs=256), 64 * n
    )


def variants(card: Card, layout: Layout, dtype: torch.dtype, n: int) -> list[Variant]:
    """Every kernel that a layer with ``n`` outputs can need, whatever lengths arrive."""
    rows = range(1, fused_rows(card, layout, dtype) + 1)
    products = dict.fromkeys(fused(card, layout, dtype, m, n) for m in rows)
    others = reducer(card, dtype, n), dequantizer(card, layout, dtype, n), gatherer(card, layout, n)
    return [*products, *others]


def launch(card: Card, layout: Layout, dtype: torch.dtype, m: int, n: int, k: int) -> Launch:
    """How to multiply [m, k] by an [n, k] weight, for ``m`` up to ``fused_rows``."""
    variant = fused(card, layout, dtype, m, n)
    tiles = ceil_div(m, variant.rows) * ceil_div(n, variant.outputs)
    steps = ceil_div(k, layout.chunk * variant.chunks)
    if variant.kernel != "mma":  # these split K among their own threads, and need one launch
        return Launch(variant, tiles, 1, steps)
    # As many as are resident at once, and with enough steps each to fill the pipeline.
    resident = 4 if variant.rows == 16 else 2
    splits = min(resident * card.processors // tiles, steps // 4)
    each = ceil_div(steps, max(1, min(splits, MAX_SPLITS)))
    return Launch(variant, tiles, ceil_div(steps, each), each)


def block_outputs(n: int, k: int, dtype: torch.dtype, scratch: int) -> int:
    """The outputs to dequantize at once: even blocks within ``scratch`` bytes, if one row fits."""
    most = max(1, scratch // (k * dtype.itemsize))
    if most >= n:
        return n
    unit = min(256, 1 << most.bit_length() - 1)  # whole tiles of the vendor's matmul
    blocks = ceil_div(n, most // unit * unit)
    return ceil_div(n, blocks * unit) * unit


def block_chunks(n: int, k: int, layout: Layout, dtype: torch.dtype, scratch: int) -> int:
    """The chunks of every output to dequantize at once for a gradient, on the same terms."""
    chunks, most = ceil_div(k, layout.chunk), max(1, scratch // (n * layout.chunk * dtype.itemsize))
    return ceil_div(chunks, ceil_div(chunks, most))


def _has_mma(card: Card, layout: Layout, dtype: torch.dtype) -> bool:
    """Whether tensor cores serve. A code book needs NVIDIA's, and has only 16 bits on them."""
    return card.tensor_cores and not (layout.codebook and (card.amd or dtype == torch.float32))


def _skinny(card: Card, layout: Layout, dtype: torch.dtype, rows: int, n: int) -> Variant:
    """The most loads in flight with which all programs are still resident at once.

    A second wave of programs would leave most of the card idle. The limits were timed on an H100.
    """
    crowd = ceil_div(n, 16) / card.processors  # programs of 16 outputs to a multiprocessor
    warps = 8 if rows == 8 and crowd <= 2 else 4
    outputs = 32 if rows == 16 and crowd > 5 and _mma_rows(layout, dtype) == 64 else 16
    prefetch = rows == 8 and crowd <= 5
    return Variant("skinny", dtype, layout, warps, outputs, rows, warps, prefetch=prefetch)


def _gemv_rows(layout: Layout, dtype: torch.dtype) -> int:
    """The most rows whose inputs, 8 for each plane, fit in 64 of a thread's registers."""
    return min(4, 32 // (layout.planes * dtype.itemsize))


def _gemv(card: Card, layout: Layout, dtype: torch.dtype, rows: int, n: int) -> Variant:
    # Four outputs to a thread halve the work on the inputs, where their scales leave room.
    roomy = layout.registers <= (1 if rows == 4 else 2) and dtype.itemsize * layout.planes <= 8
    outputs = 32 if roomy else 16
    # A multiprocessor has registers for 256 to 384 of these threads. Where there are enough
    # programs, they are halved, so that one starts or ends while another streams.
    threads = _THREADS // 2 if rows == 1 and n > outputs * card.processors else _THREADS
    chunks = threads // layout.plane
    return Variant("gemv", dtype, layout, threads // card.warp, outputs, rows, chunks)


def _mma_rows(layout: Layout, dtype: torch.dtype) -> int:
    """The most rows in a tile that spills nothing.

    The compiler overlaps the groups of a chunk, and keeps a tile of sums in registers for each.
    """
    load = max(layout.registers, layout.planes // 2)
    load *= 2 if dtype == torch.float32 else 1
    load *= 2 if layout.grid & OFFSETS else 1  # the sums of the inputs take a tile too
    return 64 if load <= 2 else 32 if load <= 4 else 16


def _mma(card: Card, layout: Layout, dtype: torch.dtype, rows: int) -> Variant:
    each = min(32, 16 * _mma_rows(layout, dtype) // rows)  # a warp's outputs
    outputs, warps = 128, 128 // each
    if card.target in ("sm_90", "sm_100") and rows == 16 and _is_light(layout, dtype):
        # With two warps Triton uses mma.sync, all in registers. The newer instructions cost a
        # fence and a wait for each plane, which so few rows do not repay.
        warps = 2
    words = layout.runs * (2 if layout.grid & OFFSETS else 1)
    stage = outputs * (2 * layout.plane + 4 * words) + rows * layout.chunk * dtype.itemsize
    # Registers allow one program of 8 warps on a multiprocessor, and at least two smaller ones.
    buffers = card.shared * 4 // 5 // (1 if warps == 8 else 2) // stage
    spare = card.target not in ("sm_90", "sm_100")  # mma.sync's last stage is in registers
    most = 2 if layout.runs > 4 else 4  # each load in flight holds a mask and an address
    stages = max(2, min(most, buffers + spare)) if card.nvidia else 1
    return Variant("mma", dtype, layout, warps, outputs, rows, stages=stages)


def _is_light(layout: Layout, dtype: torch.dtype) -> bool:
    return layout.runs == 1 and _mma_rows(layout, dtype) == 64


def _widened(card: Card, variant: Variant, n: int) -> Variant:
    """The interpreter's time goes by programs, not by elements, so it gets fewer and wider ones."""
    if card != INTERPRETER:
        return variant
    return replace(variant, outputs=max(variant.outputs, min(1 << (n - 1).bit_length(), 2048)))
