THREADS: str
COMPILER: str
STRUCT_BYTES: int

def isas() -> tuple[str, ...]: ...
def pack_codes(shape: bytes, data: int, size: int, packed: int, threads: int, /) -> None: ...
def rows(shape: bytes, data: int, size: int, count: int, index: int, out: int, /) -> bool: ...
def matmul(
    shape: bytes,
    data: int,
    size: int,
    isa: int,
    dtype: int,
    rows: int,
    x: int,
    y: int,
    threads: int,
    /,
) -> None: ...
def decode(
    isa: int, model: int, runs: int, count: int, x: int, hidden: int, logits: int, threads: int, /
) -> None: ...
