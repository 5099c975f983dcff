"""Methods: every weight is valid, near its float, and the same each time."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from qbackends import QuantWeight, Scheme
from qbackends.methods import Statistics, calls, rtn

from ..bench import identical, same
from ..catalog import check
from ..interleave import together
from ..settings import poisoned
from ..subject import DTYPES, SCHEMES, Part, require

_MOST_ERROR = 1.5
"""A method's error, as a multiple of plain rounding's. It catches faults, and ranks nothing."""
_UNDER_A_SIZE = 1025
"""With so many tokens, a method that takes no data gets their costs, as under a size."""


def _schemes(subject: Part, limit: int | None = None) -> list[Scheme]:
    taken = [scheme for scheme in SCHEMES if subject.takes(calls.declined(subject.part, scheme))]
    return taken if subject.full or limit is None else taken[:: -(-len(taken) // limit) or 1]


def _statistics(subject: Part, x: Tensor) -> Statistics | None:
    gram = x.T @ x
    if subject.part.needs_data:
        return Statistics(gram.diagonal(), gram, len(x))
    return Statistics(gram.diagonal() / len(x)) if len(x) == _UNDER_A_SIZE else None


def _quantize(subject: Part, matrix: Tensor, scheme: Scheme, x: Tensor, what: str) -> QuantWeight:
    """The method's result for a layer whose inputs are ``x``. The core checks its form."""
    subject.case(f"{scheme}, {matrix.dtype} {list(matrix.shape)}, {what}", 2)
    given, statistics = matrix.clone(), _statistics(subject, x)
    weight = calls.quantize(subject.part, given, scheme, statistics, "the layer")
    require(same(given, matrix), "it wrote to the float weight")
    if statistics is not None and statistics.gram is not None:
        require(same(statistics.gram, x.T @ x), "it wrote to the statistics")
    require(weight.dequantize().isfinite().all(), "the weight holds NaN or inf once dequantized")
    return weight


@check("method")
@poisoned()
def test_accuracy(subject: Part) -> None:
    """In every scheme, at whole and partial groups, it loses about as little as rounding."""
    for turn, scheme in enumerate(_schemes(subject)):
        width = (256, 100, 288)[turn % 3]
        matrix, x = (
            (subject.normal(33, width) / 16).to(DTYPES[turn // 3 % 3]),
            subject.normal(_UNDER_A_SIZE - (turn % 4 < 2), width),
        )
        matrix = matrix.T.contiguous().T if turn % 2 else matrix  # a Conv1D's is transposed
        found = _quantize(subject, matrix, scheme, x, "normal values")
        ours, plain = (
            (w.dequantize() - matrix).norm() for w in (found, rtn.quantize(matrix, scheme))
        )
        require(ours <= _MOST_ERROR * plain, f"its error is {ours / plain:.3g} times rounding's")


def _degenerate(subject: Part) -> Iterator[tuple[str, Tensor, Tensor]]:
    matrix, x = subject.normal(5, 64), subject.normal(200, 64)
    spike, dead = matrix.clone(), x.clone()
    spike[0, 3], spike[1], dead[:, ::3] = 3e4, 0, 0
    weights = {"all zero": 0 * matrix, "constant": 0 * matrix + 0.3, "positive": matrix.abs() + 1}
    weights |= {"an outlier and a zero row": spike, "tiny": 1e-12 * matrix, "huge": 1e12 * matrix}
    yield from ((f"weights: {what}", weight, x) for what, weight in weights.items())
    yield "one weight", matrix[:1, :1], x[:, :1]
    inputs = {"all zero": 0 * x, "some dead": dead, "one token": x[:1], "all alike": 0 * x + 1}
    inputs |= {"tiny": 1e-12 * x, "huge": 1e12 * x}
    for what, each in inputs.items() if subject.part.needs_data else ():
        yield f"inputs: {what}", matrix, each


@check("method")
@poisoned()
def test_degenerate(subject: Part) -> None:
    """Zero, constant, tiny and huge weights, and singular statistics."""
    for scheme in _schemes(subject, 16):
        for what, matrix, x in _degenerate(subject):
            error = (
                (_quantize(subject, matrix, scheme, x, what).dequantize() - matrix).double().norm()
            )
            size = matrix.double().norm()
            require(
                error <= size + 1e-30, f"its error is {error:.3g}, for weights of norm {size:.3g}"
            )


@check("method")
def test_repeats(subject: Part) -> None:
    """The same bits after other layers, under any global seed, and from several threads."""
    for scheme in _schemes(subject, 6):
        matrix, other, x = (
            subject.normal(16, 128),
            subject.normal(16, 128),
            subject.normal(512, 128),
        )
        state = torch.get_rng_state()
        first = _quantize(subject, matrix, scheme, x, "a first call").dequantize()
        require(torch.equal(state, torch.get_rng_state()), "it drew from torch's global generator")
        _quantize(subject, 4 * other, scheme, x.flip(1), "another layer")
        again = _quantize(subject, matrix, scheme, x, "a repeated call")
        identical(again.dequantize(), first, "the first result")
        subject.case(f"{scheme}, four threads at once", 4)
        shared = _statistics(subject, x)
        work = [
            partial(subject.part.quantize, each, scheme, shared) for each in (matrix, other) * 2
        ]
        for weight in together(work)[::2]:
            identical(weight.dequantize(), first, "the serial result")


@check("method", when=lambda method: not method.needs_data)
def test_rows_apart(subject: Part) -> None:
    """``load`` gives it a few rows at a time, and must get what ``apply`` does."""
    for scheme in _schemes(subject, 6):
        matrix = subject.normal(16, 128) * 2.0 ** torch.arange(16, device=subject.device)[:, None]
        whole = _quantize(subject, matrix, scheme, matrix, "every row").dequantize()
        some = _quantize(subject, matrix[3:8], scheme, matrix, "five rows").dequantize()
        identical(some, whole[3:8], "those rows of the whole matrix")
