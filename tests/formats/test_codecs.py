"""One layer at a time: literal bytes, and round trips over seeded weights."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qbackends import CheckpointError, LayerSpec, QuantWarning, QuantWeight, Scheme, bitpack
from qbackends.formats import Settings
from qbackends.samples import random_weight
from qbackends.weight import restate
from qbackends_formats import awq, bitsandbytes, chatglm, compressed_tensors, gptq, groups

GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.6.0"]}}


def weight_of(scheme, inputs=64, outputs=32, seed=0):
    spec = LayerSpec(Scheme.parse(scheme), inputs, outputs, torch.device("cpu"), torch.float32)
    return random_weight(spec, seed)


def words(*values):
    return torch.tensor([values]).to(torch.int32)


def same(one, other):
    return torch.equal(one.dequantize(), other.dequantize())


schemes = st.builds(
    Scheme, st.sampled_from([2, 3, 4, 8]), st.sampled_from([None, 16, 32, 64]), st.booleans()
)


@given(schemes, st.sampled_from([32, 96, 160]), st.booleans(), st.booleans(), st.integers(0, 99))
def test_gptq_round_trips_in_both_dialects(scheme, inputs, shuffled, by_word, seed):
    weight = weight_of(scheme, inputs, seed=seed)
    if shuffled:
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))
        weight = replace(weight, perm=order)
    notes = []
    settings = Settings(GPTQMODEL if by_word else {}, notes.append)
    assert same(gptq.decode(gptq.encode(weight), settings), weight)
    assert not notes


@given(schemes, st.integers(1, 3), st.integers(1, 40), st.integers(0, 99))
def test_compressed_tensors_round_trips(scheme, blocks, outputs, seed):
    weight = weight_of(scheme, 64 * blocks, outputs, seed)
    assert same(compressed_tensors.decode(compressed_tensors.encode(weight), Settings()), weight)


@given(schemes, st.integers(1, 3), st.integers(1, 5), st.integers(0, 99))
def test_awq_round_trips(scheme, blocks, words, seed):
    weight = weight_of(replace(scheme, bits=4), 64 * blocks, 8 * words, seed)
    assert same(awq.decode(awq.encode(weight), Settings()), weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (5, 7), (3, 64), (1 << 16, 141)])
def test_gathering_packed_columns(bits, outputs, inputs):
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    order = torch.randperm(inputs)
    gathered = groups.gather_columns(bitpack.pack(codes, bits), bits, order)
    assert torch.equal(gathered, bitpack.pack(codes[:, order], bits))


@given(schemes, st.sampled_from([1, 8, 16]), st.integers(1, 200))
def test_restating_changes_no_value(scheme, size, inputs):
    weight = weight_of(scheme, inputs, 3)
    assert same(restate(weight, Scheme(scheme.bits, size, False)), weight)


@pytest.mark.parametrize("book", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(8, 128), (8, 96), (7, 33), (6, 16)])
@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_own_blocks(book, shape, nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(
        torch.randn(shape), quant_type=book, compress_statistics=nested
    )
    tensors = {"weight": packed} | {f"weight.{k}": v for k, v in state.as_dict(True).items()}
    if len(packed) % 2 == 0:
        tensors["weight"] = packed.flatten().view(torch.bfloat16).unsqueeze(1)
    weight = bitsandbytes.decode(tensors, Settings())
    state.shape = torch.Size([1, shape[0] * shape[1]])
    expected = functional.dequantize_4bit(packed, state).reshape(shape)
    torch.testing.assert_close(weight.dequantize(), expected)
    assert same(bitsandbytes.decode(bitsandbytes.encode(weight), Settings()), weight)


def test_chatglm_puts_the_even_column_in_the_high_nibble():
    stream = torch.tensor([[0x7F, 0x91]], dtype=torch.uint8).view(torch.int8)
    tensors = {"weight": stream, "weight_scale": torch.tensor([2.0])}
    four = chatglm.decode(tensors, Settings({"quantization_bit": 4}))
    assert four.dequantize().tolist() == [[14, -2, -14, 2]]
    assert chatglm.decode(tensors, Settings(), 2).dequantize().tolist() == [[254, -222]]


def test_awq_interleaves_its_nibbles():
    tensors = {"qweight": words(0x76543210), "qzeros": words(0), "scales": torch.ones(1, 8)}
    values = awq.decode(tensors, Settings()).dequantize()
    assert values.flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def zero_points(word, **settings):
    tensors = {"qweight": words(*[0] * 8), "qzeros": words(word), "scales": -torch.ones(1, 8)}
    return gptq.decode(tensors, Settings(settings)).dequantize()[:, 0].tolist()


def test_the_zero_point_dialects():
    assert zero_points(0x77777777) == [8] * 8
    assert zero_points(0x88888888, checkpoint_format="GPTQ_v2") == [8] * 8
    assert zero_points(0x88888805 - 0x11111111, **GPTQMODEL) == [5, 0, *[8] * 6]
    with pytest.warns(QuantWarning, match="zero point of 0"):
        assert zero_points(0xFFFFFFF4) == [5, *[0] * 7]


@pytest.mark.parametrize(("word", "label"), [(0x88888888, "gptq"), (0x77777777, "gptq_v2")])
def test_a_wrong_label_on_a_symmetric_layer(word, label):
    with pytest.warns(QuantWarning, match=f"labelled '{label}'"):
        assert zero_points(word, sym=True, checkpoint_format=label) == [8] * 8


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int64])
def test_gptq_words_of_other_widths(dtype):
    weight = weight_of("int4-g32")
    tensors = gptq.encode(weight)
    tensors["qweight"] = tensors["qweight"].T.contiguous().view(dtype).T
    tensors["qzeros"] = tensors["qzeros"].view(dtype)
    assert same(gptq.decode(tensors, Settings(GPTQMODEL)), weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_first_gptq_for_llama_files(bits):
    weight = weight_of(Scheme(bits, None, False))
    scales = weight.scales.float()
    tensors = {"qweight": weight.packed.T, "scales": scales, "zeros": scales * weight.zeros}
    assert same(gptq.decode(tensors, Settings(), 64), weight)
    with pytest.raises(CheckpointError, match="multiple"):
        gptq.decode(tensors | {"zeros": scales * 0.5}, Settings(), 64)


def test_unequal_groups_are_read_as_stored():
    g_idx, codes = torch.tensor([1, 0, 1, 1, 2, 1, 0, 1]), torch.arange(64).view(8, 8) % 16
    scales = torch.tensor([1.0, 10, 100]).expand(8, 3)
    tensors = gptq.encode(QuantWeight.from_codes(Scheme(4, 3), codes, scales)) | {"g_idx": g_idx}
    with pytest.warns(QuantWarning, match="unequal"):
        weight = gptq.decode(tensors, Settings())
    assert torch.equal(weight.dequantize(), (codes - 8) * scales[:, g_idx])


def test_older_compressed_tensors_leave_zero_points_unpacked():
    weight = weight_of("int4-g32")
    tensors = compressed_tensors.encode(weight)
    assert tensors["weight_zero_point"].shape == (bitpack.words(32, 4), 2)
    tensors["weight_zero_point"] = weight.zeros.to(torch.int8) - 8
    assert same(compressed_tensors.decode(tensors, Settings()), weight)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 33), (16, 64), (203, 95)])
def test_gathering_columns_moves_each_code(bits, rows, width, monkeypatch):
    monkeypatch.setattr("qbackends.weight.BLOCK_ELEMENTS", 1024)
    codes, order = torch.randint(1 << bits, (rows, width)), torch.randperm(width)
    packed = bitpack.pack(codes, bits)
    for source in (packed.clone(), packed.T.contiguous().T):
        assert torch.equal(
            groups.gather_columns(source, bits, order), bitpack.pack(codes[:, order], bits)
        )
        assert torch.equal(source, packed)


def test_one_grid_for_a_whole_compressed_tensor():
    weight = weight_of("int4-row")
    grid = {"weight_scale": torch.tensor([0.5]), "weight_zero_point": torch.tensor([-3]).char()}
    found = compressed_tensors.decode(compressed_tensors.encode(weight) | grid, Settings(), 64)
    assert torch.equal(found.dequantize(), (weight.codes().float() - 5) / 2)
