import bitsandbytes as bnb
import pytest
import torch
import transformers
from torch import nn

import qbackends
from helpers import distance, layers, logits, tiny


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    ],
)
def test_bitsandbytes_layers_are_taken_over_exactly(tmp_path, settings, warm):
    tiny().save_pretrained(tmp_path / "float")
    config = transformers.BitsAndBytesConfig(**settings)
    theirs, model = (
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "float", quantization_config=config, dtype=torch.float32, device_map="cpu"
        )
        for _ in range(2)
    )
    weight = theirs.model.layers[1].mlp.down_proj.weight
    if "load_in_8bit" in settings:
        expected = weight.data * weight.SCB[:, None] / 127
    else:
        expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    if warm:
        logits(model)
    # On a CPU with AVX512-BF16, bitsandbytes rounds its scales to bfloat16 at the first call.
    is_rounded = warm and "load_in_4bit" in settings and bnb.functional.has_avx512bf16()
    with pytest.raises(qbackends.UsageError, match=r"another library.*apply\(model\) first"):
        qbackends.dequantize(model)
    with pytest.raises(qbackends.UsageError, match="another library"):
        qbackends.save(model, tmp_path / "plain", "float")
    qbackends.apply(model)
    assert len(layers(model)) == 14
    assert type(model.lm_head) is nn.Linear
    assert "adopted" in str(qbackends.report(model))
    limits = {"rtol": 2**-8, "atol": 0} if is_rounded else {}
    torch.testing.assert_close(model.model.layers[1].mlp.down_proj.dequantize(), expected, **limits)
    assert distance(logits(model), logits(theirs)) < 0.05
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(logits(qbackends.load(tmp_path / "ours")), logits(model))
    model.dequantize().save_pretrained(tmp_path / "plain")
    assert "quant" not in (tmp_path / "plain/config.json").read_text()
    assert distance(logits(type(model).from_pretrained(tmp_path / "plain")), logits(theirs)) < 0.05


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("nested", [False, True])
def test_a_layer_that_bitsandbytes_repacked_is_read_exactly_and_left_alone(nested, storage):
    layer = bnb.nn.LinearNF4(192, 64, compress_statistics=nested, quant_storage=storage).to("cpu")
    plain = layer.weight.data.clone()
    packed, state = bnb.functional._convert_weight_packed_for_cpu(plain, layer.weight.quant_state)
    layer.weight.data, scales = packed.clone(), state.absmax.clone()
    rounded = bnb.functional.QuantState(
        scales.T.flatten().float(), state.shape, state.code, 64, "nf4", torch.float32
    )
    expected = bnb.functional.dequantize_4bit(plain, rounded)
    model = qbackends.apply(nn.Sequential(layer))
    torch.testing.assert_close(model[0].dequantize(), expected)
    assert state.packing_format_for_cpu
    assert torch.equal(layer.weight.data, packed)
    assert torch.equal(state.absmax, scales)


class MossLinear(nn.Module):
    """The buffers of MOSS's layer, whose kernel cannot start."""

    def __init__(self, codes, zeros):
        super().__init__()
        self.bits, self.groupsize = 4, 32
        self.outfeatures, self.infeatures = codes.shape
        shifts = torch.arange(0, 32, 4)
        words = (codes.unflatten(1, (-1, 8)) << shifts).sum(2)
        self.register_buffer("qweight", words.T.int())
        self.register_buffer("qzeros", ((zeros - 1).T.unflatten(1, (-1, 8)) << shifts).sum(2).int())
        self.register_buffer("scales", torch.rand(zeros.T.shape).half())
        self.register_buffer("g_idx", torch.arange(self.infeatures, dtype=torch.int32) // 32)
        self.register_buffer("bias", torch.randn(self.outfeatures).half())

    def forward(self, x):
        raise OSError("cannot find -lcuda")


def test_a_moss_layer_that_cannot_run_is_cured():
    codes, zeros = torch.randint(0, 16, (16, 64)), torch.randint(1, 16, (16, 2))
    layer, x = MossLinear(codes, zeros), torch.randn(3, 64)
    weight = (codes - zeros.repeat_interleave(32, 1)) * layer.scales.T.repeat_interleave(
        32, 1
    ).float()
    model = qbackends.apply(nn.Sequential(layer), backend="reference")
    torch.testing.assert_close(model(x), x @ weight.T + layer.bias, rtol=1e-4, atol=1e-4)


def test_a_repacked_layer_that_cannot_be_read_is_refused_by_name():
    layer = MossLinear(torch.randint(0, 16, (16, 64)), torch.randint(1, 16, (16, 2)))
    layer.QUANT_TYPE = "marlin"
    model = nn.Sequential(nn.Linear(8, 8), layer)
    with pytest.raises(qbackends.WeightError, match=r"layer '1'.*qbackends\.load"):
        qbackends.apply(model, "int8")
    assert not layers(model)
