"""A diffusers model goes through ``save`` and ``load``, and its own methods refuse it."""

import json

import pytest
import torch

import qbackends
from qbackends import CheckpointError

diffusers = pytest.importorskip("diffusers", reason="runs in `tox -e integrations`")
pytestmark = pytest.mark.integrations


def unet():
    blocks = {
        "down_block_types": ("AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
    }
    model = diffusers.UNet2DModel(8, block_out_channels=(32, 64), layers_per_block=1, **blocks)
    return model.eval(), (torch.randn(1, 3, 8, 8), 3)


def dit():
    """Its table of positions is computed, and never stored."""
    model = diffusers.DiTTransformer2DModel(2, 32, num_layers=2, sample_size=8)
    return model.eval(), (torch.randn(1, 4, 8, 8), torch.tensor([10]), torch.tensor([3]))


def wan():
    """It keeps some modules in float32, whatever its dtype."""
    sizes = {"text_dim": 32, "freq_dim": 32, "ffn_dim": 64, "num_layers": 1, "rope_max_seq_len": 32}
    model = diffusers.WanTransformer3DModel((1, 2, 2), 2, 24, 4, 4, **sizes)
    return model.eval(), (torch.randn(1, 4, 1, 4, 4), torch.tensor([10]), torch.randn(1, 5, 32))


@pytest.mark.parametrize("build", [unet, dit, wan])
def test_save_and_load_keep_the_model(build, tmp_path):
    model, inputs = build()
    model.save_pretrained(tmp_path / "pipe/model")
    qbackends.save(qbackends.apply(model, "int4"), tmp_path / "int4")
    state = torch.get_rng_state()
    for reopened in (
        qbackends.load(tmp_path / "int4"),
        qbackends.load(tmp_path / "int4", model=type(model)),
        qbackends.load(tmp_path / "pipe", subfolder="model", scheme="int4"),
    ):
        assert type(reopened) is type(model)
        assert torch.equal(reopened(*inputs).sample, model(*inputs).sample)
    assert torch.equal(torch.get_rng_state(), state)


def test_load_gives_each_tensor_the_dtype_that_diffusers_does(tmp_path):
    model, _ = wan()
    model.save_pretrained(tmp_path)
    theirs = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16).state_dict()
    ours = qbackends.load(tmp_path, dtype="bfloat16").state_dict()
    assert {tensor.dtype for tensor in theirs.values()} == {torch.bfloat16, torch.float32}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("part", ["", "mid_block"])
def test_save_pretrained_is_refused_and_each_remedy_works(part, tmp_path):
    model, inputs = unet()
    qbackends.apply(model.get_submodule(part))
    expected = model(*inputs).sample
    for owner in (model, diffusers.DDPMPipeline(model, diffusers.DDPMScheduler())):
        with pytest.raises(CheckpointError, match=r"UNet2DModel has .* qbackends\.save"):
            owner.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.rglob("*.safetensors"))
    qbackends.save(model, tmp_path / "out")
    assert torch.equal(qbackends.load(tmp_path / "out")(*inputs).sample, expected)
    with pytest.raises(ValueError, match="Unknown quantization type, got qbackends"):
        type(model).from_pretrained(tmp_path / "out")
    with pytest.raises(CheckpointError, match="dequantize"):
        qbackends.save(model, tmp_path / "float", "float")
    qbackends.dequantize(model).save_pretrained(tmp_path / "float")
    floats = type(model).from_pretrained(tmp_path / "float")
    assert (floats(*inputs).sample - expected).norm() < 0.02 * expected.norm()


def test_a_pipeline_takes_a_loaded_model(tmp_path):
    def image(pipe):
        options = {"num_inference_steps": 2, "output_type": "np"}
        return pipe(generator=torch.Generator().manual_seed(0), **options).images

    pipe = diffusers.DDPMPipeline(unet()[0], diffusers.DDPMScheduler())
    pipe.save_pretrained(tmp_path / "pipe")
    qbackends.save(qbackends.apply(pipe.unet, "int4"), tmp_path / "int4")
    reopened = qbackends.load(tmp_path / "int4")
    rebuilt = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "pipe", unet=reopened)
    assert (image(rebuilt) == image(pipe)).all()
    with pytest.raises(qbackends.UsageError, match="replace the float model"):
        qbackends.save(reopened, tmp_path / "pipe/unet")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"_class_name": "DDPMScheduler"}, "not a model class"),
        ({"num_layers": 3}, "transformer_blocks.2"),
        ({"num_layers": 10**9}, "far more layers"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, words, tmp_path):
    qbackends.save(qbackends.apply(dit()[0]), tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(CheckpointError, match=words):
        qbackends.load(tmp_path)
