THREADS: str
COMPILER: str

def isas() -> tuple[str, ...]: ...
def pack_codes(shape: bytes, data: int, size: int, packed: int, /) -> None: ...
def rows(shape: bytes, data: int, size: int, count: int, index: int, out: int, /) -> bool: ...
def rms_norm(
    dtype: int, rows: int, width: int, x: int, weight: int, y: int, eps: float, /
) -> None: ...
def rotate(dtype: int, x: int, cos: int, sin: int, y: int, /, *heads: int) -> None: ...
def matmul(
    isa: int, dtype: int, rows: int, x: int, threads: int, turns: bool, /, *products: bytes | int
) -> None:
    """Each product is four arguments: a weight's shape, data and size, and the result."""

def fused_matmuls(
    isa: int,
    dtype: int,
    rows: int,
    x: int,
    threads: int,
    turns: bool,
    norm: int,
    times: int,
    plus: int,
    eps: float,
    /,
    *products: bytes | int,
) -> None: ...
