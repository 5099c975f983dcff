"""FP8, FP4, W8A8 and MLX checkpoints. torch's own FP8 and plain arithmetic give what is right."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import qbackends
from qbackends import CheckpointError, bitpack

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
pytestmark = pytest.mark.filterwarnings("ignore:.*rounded activations")


def spread(scales, shape, tile):
    scales = scales.float().reshape(-1, 1) if scales.ndim < 2 else scales.float()
    rows, columns = (torch.arange(n) // (size or n) for n, size in zip(shape, tile, strict=True))
    return scales[rows][:, columns]


def eight(name, tile, dtype=E4M3):
    def make(rows, width):
        codes = (torch.randn(rows, width) * 30).clamp(-127, 127).to(dtype)
        counts = [-(-n // (size or n)) for n, size in zip((rows, width), tile, strict=True)]
        scales = (torch.rand(counts) + 1) / 600
        scales = scales.squeeze() if tile == (None, None) else scales
        return {"weight": codes, name: scales}, codes.float() * spread(scales, codes.shape, tile)

    return make


def nibbles(rows, width):
    codes = torch.randint(16, (rows, width))
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), E2M1[codes]


def nvfp4(codes_name, factor_name, factor):
    def make(rows, width):
        (packed, values), scales = (
            nibbles(rows, width),
            (torch.rand(rows, width // 16) * 400).to(E4M3),
        )
        tensors = {codes_name: packed, "weight_scale": scales, factor_name: torch.tensor(factor)}
        return tensors, values * spread(scales, values.shape, (1, 16)) / 8192

    return make


def mxfp4(rows, width):
    (packed, values), powers = nibbles(rows, width), torch.randint(119, 123, (rows, width // 32))
    scales = spread(2.0 ** (powers - 127), values.shape, (1, 32))
    return {"weight_packed": packed, "weight_scale": powers.byte()}, values * scales


def mlx(bits):
    def make(rows, width):
        codes = torch.randint(1 << bits, (rows, width))
        scales = (torch.rand(rows, width // 32) / -(4 << bits)).half()
        offsets = torch.rand(rows, width // 32).half() / 8
        tensors = {"weight": bitpack.pack(codes, bits).view(torch.uint32)}
        values = codes * spread(scales, codes.shape, (1, 32)) + spread(
            offsets, codes.shape, (1, 32)
        )
        return tensors | {"scales": scales, "biases": offsets}, values

    return make


def compressed(layout, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


WRITERS = {
    "fp8 tiles": (
        eight("weight_scale_inv", (48, 48)),
        {"quant_method": "fp8", "weight_block_size": [48, 48]},
    ),
    "fp8 tensor": (eight("weight_scale", (None, None)), {"quant_method": "fp8"}),
    "fbgemm": (eight("weight_scale", (1, None)), {"quant_method": "fbgemm_fp8"}),
    "compressed fp8 tiles": (
        eight("weight_scale", (48, 32)),
        compressed("float-quantized", type="float", strategy="block", block_structure=[48, 32]),
    ),
    "compressed int8": (eight("weight_scale", (1, None), torch.int8), compressed("int-quantized")),
    "compressed int8 tensor": (
        eight("weight_scale", (None, None), torch.int8),
        compressed("int-quantized", strategy="tensor"),
    ),
    "compressed mxfp4": (mxfp4, compressed("mxfp4-pack-quantized", type="float")),
    "compressed nvfp4": (
        nvfp4("weight_packed", "weight_global_scale", [8192.0]),
        compressed("nvfp4-pack-quantized", type="float"),
    ),
    "modelopt fp8": (
        eight("weight_scale", (None, None)),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "modelopt nvfp4, with no label": (nvfp4("weight", "weight_scale_2", 1 / 8192), None),
    **{f"mlx {bits}": (mlx(bits), {"bits": 4, "group_size": 64}) for bits in (2, 3, 5, 8)},
}


def write(model, folder, writer):
    """Save ``model`` with random layers of that kind, and give it their values."""
    make, settings = WRITERS[writer]
    torch.manual_seed(0)
    tensors = dict(model.state_dict())
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        stored, values = make(*tensors[name].shape)
        tensors.pop(name).copy_(values)
        tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}
    for name in [name for name in tensors if name.endswith("experts.down_proj")]:
        gate, up = tensors.pop(name.replace("down", "gate_up")).chunk(2, dim=1)
        for part, stack in (("gate", gate), ("up", up), ("down", tensors.pop(name))):
            stored, values = zip(*(make(*matrix.shape) for matrix in stack), strict=True)
            stack.copy_(torch.stack(values))
            prefix = name.replace("mlp.experts.down", f"block_sparse_moe.switch_mlp.{part}")
            tensors |= {f"{prefix}.{k}": torch.stack([e[k] for e in stored]) for k in stored[0]}
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("writer", "family"), [*((w, "llama") for w in WRITERS), ("mlx 3", "mixtral")]
)
def test_it_opens_packed_and_saves_in_our_format(tiny, logits, tmp_path, writer, family):
    write(model := tiny(family), tmp_path, writer)
    loaded = qbackends.load(tmp_path, backend="reference")
    assert sum(isinstance(m, qbackends.Linear) for m in loaded.modules()) >= 14
    assert (logits(loaded) - logits(model)).abs().max() < 1e-5
    qbackends.save(loaded, tmp_path / "floats", "float")
    assert (logits(qbackends.load(tmp_path / "floats")) - logits(model)).abs().max() < 1e-5
    qbackends.save(loaded, tmp_path / "out", "qbackends")
    assert torch.equal(
        logits(qbackends.load(tmp_path / "out", backend="reference")), logits(loaded)
    )


def nan_in(tensor):
    if tensor.itemsize > 1:
        return torch.full_like(tensor, torch.nan)
    return torch.full_like(tensor.view(torch.uint8), 255).view(tensor.dtype)


DAMAGE = {
    "missing": lambda tensor: None,
    "float64": lambda tensor: torch.zeros(3, 5, 7, dtype=torch.float64),
    "short": lambda tensor: tensor.flatten()[:0],
    "NaN": nan_in,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_damage_to_any_tensor_names_the_file_and_the_layer(tiny, tmp_path, writer):
    write(tiny(), tmp_path, writer)
    file, layer = tmp_path / "model.safetensors", "model.layers.1.mlp.up_proj"
    whole = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in [name for name in whole if name.startswith(layer)]:
        for kind, damage in DAMAGE.items():
            is_codes = name.endswith(("weight", "packed")) and whole[name].dtype != E4M3
            if kind != "NaN" or not is_codes:
                tensors = whole | {name: damage(whole[name])}
                save_file({k: t for k, t in tensors.items() if t is not None}, file)
                with pytest.raises(CheckpointError, match=f"model.safetensors.*{layer}"):
                    qbackends.load(tmp_path)


@pytest.mark.parametrize("method", ["hqq", "torchao", "exl3"])
def test_what_we_do_not_read_is_named_and_not_called_damaged(saved, method):
    _, folder = saved()
    folder.configure({"quant_method": method})
    with pytest.raises(CheckpointError, match=f"'{method}', which we do not read") as caught:
        qbackends.load(folder.path)
    assert "damaged" not in str(caught.value)
