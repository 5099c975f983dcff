"""The interpreter cannot run inline PTX, so its few kinds of instruction are evaluated here."""

import pytest
import torch

import qbackends
from qbackends_triton import tiles
from qbackends_triton.layout import Layout

pytestmark = pytest.mark.usefixtures("interpreter")


def evaluate(text, dtype, inputs):
    """Run PTX on registers that are int32 tensors, and return $0."""
    registers = dict(inputs)

    def read(name):
        if name in registers:
            return registers[name]
        return torch.tensor([int(name, 0)]).int()

    for statement in filter(str.strip, text.strip("{} ").split(";")):
        opcode, target, *sources = statement.replace(",", " ").split()
        if opcode == ".reg":
            continue
        values = [read(source) for source in sources]
        if opcode == "mov.b32":
            (result,) = values
        elif opcode == "shr.b32":
            result = ((values[0].long() & 0xFFFFFFFF) >> values[1]).int()
        elif opcode == "shl.b32":
            result = values[0] << values[1]
        elif opcode == "and.b32":
            result = values[0] & values[1]
        elif opcode == "prmt.b32":
            a, b, selector = torch.broadcast_tensors(*values)
            nibbles = selector[:, None] >> torch.arange(0, 16, 4) & 15
            assert nibbles.max() < 8, "the top bit of a nibble would spread the byte's sign"
            picked = torch.stack([a, b], 1).view(torch.uint8).gather(1, nibbles)
            result = picked.view(torch.int32).flatten()
        elif opcode == "lop3.b32":
            a, b, c, table = values
            result = torch.zeros_like(a)
            for row in range(8):
                if int(table) >> row & 1:
                    result |= (
                        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                    )
        else:
            assert opcode == ("fma.rn.f16x2" if dtype == torch.float16 else "fma.rn.bf16x2")
            a, b, c = (value.view(dtype).view(-1, 2).double() for value in values)
            result = (a * b + c).to(dtype).view(torch.int32).flatten()
        registers[target] = result
    return registers["$0"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_every_element_gives_exactly_code_minus_zero(bits, dtype):
    from qbackends_triton.kernels import ptx

    every = torch.arange(1 << 16)
    elements = torch.stack([every, torch.randperm(1 << 16)], dim=1).short()
    zeros = torch.randint(1 << bits, elements.shape)
    for shift in range(0, 17 - bits, bits):
        kind = (shift, bits, dtype == torch.bfloat16)
        origins = (-ptx.offset.fn(*kind) - zeros).to(dtype)
        inputs = {"$1": elements, "$2": origins}
        inputs = {name: pairs.view(torch.int32).flatten() for name, pairs in inputs.items()}
        result = evaluate(ptx.center.fn(*kind), dtype, inputs).view(dtype).view(-1, 2)
        assert torch.equal(
            result.double(), ((elements >> shift & (1 << bits) - 1) - zeros).double()
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("book", ["nf4", "fp4", "iq4", "e2m1"])
def test_every_element_gives_exactly_its_level(book, dtype):
    from qbackends_triton.kernels import ptx

    levels = qbackends.Scheme.parse(book).levels
    variant = tiles.Variant("skinny", dtype, Layout(4, 64, codebook=book), warps=4, outputs=16)
    elements = torch.stack([torch.arange(1 << 16), torch.randperm(1 << 16)], dim=1).short()
    for shift in range(0, 16, 4):
        text = ptx.look_up.fn(shift, variant.constants(ptx=True)["BOOK"])
        result = evaluate(text, dtype, {"$1": elements.view(torch.int32).flatten()})
        wanted = torch.tensor(levels, dtype=dtype)[(elements >> shift & 15).long()]
        assert torch.equal(result.view(dtype).view(-1, 2), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shift", [0, 8])
def test_every_fp8_code_gives_exactly_its_value(shift, dtype):
    from qbackends_triton.kernels import ptx

    elements = torch.stack([torch.arange(1 << 16), torch.randperm(1 << 16)], dim=1).short()
    text = ptx.widen_fp8.fn(shift, dtype == torch.bfloat16)
    result = evaluate(text, dtype, {"$1": elements.view(torch.int32).flatten()})
    wanted = (elements >> shift).byte().view(torch.float8_e4m3fn).to(dtype)
    used = ~wanted.isnan()
    assert torch.equal(result.view(dtype).view(-1, 2)[used], wanted[used])
