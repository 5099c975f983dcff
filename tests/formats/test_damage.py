import json
import os
import random
import shutil
import warnings

import pytest
import torch

import qbackends
from qbackends import CheckpointError
from qbackends.checkpoints.checkpoint import Checkpoint
from qbackends.checkpoints.containers import writing
from qbackends.checkpoints.inspect import examine

UP = "model.layers.1.mlp.up_proj"
KINDS = [
    ("gptq", "int4-g32"),
    ("awq", "int4-g32"),
    ("compressed-tensors", "int4-g32"),
    ("bitsandbytes", "nf4"),
    ("bitsandbytes", "int8"),
    ("qbackends", "int3-g32"),
]


def refusal(path, *named, **options):
    with pytest.raises(CheckpointError) as caught:
        qbackends.load(path, backend="reference", **options)
    for text in named:
        assert text in str(caught.value)


def poisoned(tensor):
    tensor = tensor.clone()
    tensor.view(-1)[-1] = float("nan") if tensor.is_floating_point() else 99
    return tensor


@pytest.mark.parametrize(("format", "scheme"), KINDS)
def test_each_tensor_missing_misshapen_or_nan(saved, format, scheme):
    _, folder = saved(format, scheme, "qwen2")
    tensors = folder.tensors()
    names = [n for n in tensors if n.startswith(UP) and not n.endswith("weight_format")]
    for name in [*names, "model.norm.weight", "model.layers.0.self_attn.q_proj.bias"]:
        tensor = tensors[name]
        cases = [(None, "missing"), (tensor[:-1], ""), (tensor.unsqueeze(0), "")]
        if name in names and tensor.is_floating_point():
            cases.append((poisoned(tensor), "NaN"))
        for damaged, cause in cases:
            folder.write(tensors | {name: damaged})
            refusal(folder.path, "model.safetensors", name.removesuffix("nf4"), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}.g_idx": poisoned}, "out of range"),
        ({f"{UP}.g_idx": lambda g_idx: g_idx - 1}, "out of range"),
        ({f"{UP}.qweight": lambda words: words.float()}, "dtype"),
        ({f"{UP}.bias": torch.ones(128)}, "surplus"),
        ({f"{UP}.weight": torch.ones(128, 64)}, "surplus"),
        ({f"{UP}.extra": torch.ones(1)}, "surplus"),
        ({"model.layers.0.mlp.experts.0.up_proj.weight": torch.ones(128, 64)}, "surplus"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, "surplus"),
        ({"lm_head.weight": lambda weight: weight.to(torch.float8_e4m3fn)}, "dtype"),
    ],
)
def test_a_damaged_tensor(saved, changes, cause):
    _, folder = saved()
    folder.change(changes)
    refusal(folder.path, "model.safetensors", *changes, cause)


@pytest.mark.parametrize("layer", ["0.w1", "2.w3", "1.w2"])
def test_a_missing_expert(saved, layer):
    _, folder = saved(family="mixtral")
    name = f"model.layers.0.block_sparse_moe.experts.{layer}"
    folder.change({key: None for key in folder.tensors() if key.startswith(name)})
    refusal(folder.path, name, "missing")


def test_awq_scales_missing_from_one_block(saved):
    _, folder = saved("awq", family="neox")
    folder.change({"gpt_neox.layers.1.mlp.act.scales": None})
    refusal(folder.path, "layers.1.mlp.act.scales", "missing")


def test_act_order_without_any_g_idx(saved):
    _, folder = saved()
    folder.change({key: None for key in folder.tensors() if key.endswith("g_idx")})
    folder.configure({"desc_act": True})
    refusal(folder.path, "g_idx' is missing")


def test_a_float_weight_with_nan(tiny, folder_of, tmp_path):
    tiny().save_pretrained(tmp_path)
    folder_of(tmp_path).change({f"{UP}.weight": poisoned})
    refusal(tmp_path, "model.safetensors", UP, "NaN", scheme="int8")


@pytest.mark.parametrize(
    ("format", "settings", "named"),
    [
        ("gptq", {"quant_method": "hqq"}, "'hqq'"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"is_marlin_format": True}, "'marlin'"),
        ("gptq", {"bits": "four"}, "'bits'"),
        ("awq", {"version": "GEMV"}, "'gemv'"),
        ("compressed-tensors", {"config_groups": None, "format": "marlin-24"}, "marlin-24"),
        ("compressed-tensors", {"transform_config": {"config_groups": {"R1": {}}}}, "transform"),
        ("qbackends", {"version": 3}, "Upgrade"),
    ],
)
def test_a_format_that_we_do_not_know(saved, format, settings, named):
    _, folder = saved(format)
    folder.configure(settings)
    refusal(folder.path, "config.json", named)


def test_a_truncated_file(saved):
    _, folder = saved()
    data = folder.file.read_bytes()
    for size, named in ((len(data) - 1, "'model."), (len(data) // 2, "'model."), (20, ""), (0, "")):
        folder.file.write_bytes(data[:size])
        refusal(folder.path, "model.safetensors", "truncated", named)


def test_shards_and_their_index(saved, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)
    _, folder = saved()
    index = folder.path / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    name, shard = f"{UP}.qweight", folder.path / homes[f"{UP}.qweight"]
    outside = shutil.copy(shard, folder.path.parent)
    for home in (f"../{shard.name}", str(outside), f"..\\{shard.name}"):
        index.write_text(json.dumps({"weight_map": homes | {name: home}}))
        refusal(folder.path, index.name, name, "outside")
    index.write_text(json.dumps({"weight_map": homes}))
    shard.unlink()
    refusal(folder.path, shard.name, "missing")
    index.unlink()
    refusal(folder.path, shard.name, "missing")


def test_code_in_a_pickle_never_runs(saved, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    _, folder = saved()
    folder.file.unlink()
    torch.save({"weight": Runs()}, folder.path / "pytorch_model.bin")
    refusal(folder.path, "pytorch_model.bin", "weights only")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "claim",
    [
        {"vocab_size": 10**12},
        {"num_hidden_layers": 10**9},
        {"num_hidden_layers": 9000},
        {"n_positions": 10**11},
    ],
)
def test_sizes_that_a_config_claims_allocate_nothing(saved, claim):
    _, folder = saved(family="codegen" if "n_positions" in claim else "llama")
    folder.configure(**claim)
    refusal(folder.path, "config.json")


def test_sizes_that_a_file_claims_allocate_nothing(saved):
    _, folder = saved()
    record = {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}
    header = json.dumps({"huge": record}).encode()
    folder.file.write_bytes(len(header).to_bytes(8, "little") + header)
    refusal(folder.path, "'huge'", "truncated")
    folder.file.unlink()
    torch.save({"huge": torch.zeros(1).expand(2**20, 2**20)}, folder.path / "model.pt")
    refusal(folder.path, "'huge'", "claims")


def _flip_header(folder, rng):
    data = bytearray(folder.file.read_bytes())
    data[rng.randrange(8 + int.from_bytes(data[:8], "little"))] = rng.choice(b'019-",[]{}:\xff')
    folder.file.write_bytes(data)


def _cut_pickle(folder, rng):
    file = folder.path / "model.pt"
    torch.save(folder.tensors(), file)
    folder.file.unlink()
    data = bytearray(file.read_bytes())
    file.write_bytes(data[: rng.randrange(len(data))])


def _mangle_tensor(folder, rng):
    name, tensor = rng.choice(sorted(folder.tensors().items()))
    shape = [rng.choice([0, 1, 2, 3, 64]) for _ in range(rng.randrange(4))]
    if tuple(shape) == tensor.shape:  # other values in the right shape are just another model
        shape.append(2)
    mangled = rng.choice(
        [
            lambda: None,
            lambda: tensor.new_ones(shape),
            lambda: tensor.flatten()[1:],
            lambda: torch.cat([tensor.flatten()] * 2),
            lambda: tensor.to(torch.complex64),
            lambda: tensor.bool(),
        ]
    )()
    folder.change({name: mangled})


def _mangle_settings(folder, rng):
    config = folder.config()
    table = config["quantization_config"]
    key = rng.choice(sorted(table))
    while isinstance(table[key], dict) and rng.random() < 0.8:
        table = table[key]
        key = rng.choice(sorted(table))
    table[key] = rng.choice([None, -1, 0, 7, 10**30, 0.5, "", "x", [], [[]], {}, {"a": 1}, True])
    folder.configure(**config)


@pytest.mark.parametrize(("format", "scheme"), KINDS)
@pytest.mark.parametrize("rounds", [30, pytest.param(500, marks=pytest.mark.slow)])
def test_fuzzed_files_load_right_or_are_refused(saved, logits, format, scheme, rounds):
    model, folder = saved(format, scheme, num_hidden_layers=1)
    files = {file: file.read_bytes() for file in folder.path.iterdir()}
    expected, refused = logits(model), 0
    for seed in range(rounds):
        rng = random.Random(f"{format} {scheme} {seed}")
        rng.choice([_flip_header, _cut_pickle, *[_mangle_tensor, _mangle_settings] * 2])(
            folder, rng
        )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                loaded = qbackends.load(folder.path, backend="reference")
        except CheckpointError:
            refused += 1
        else:
            assert torch.equal(logits(loaded), expected), seed
        (folder.path / "model.pt").unlink(missing_ok=True)
        for file, data in files.items():
            file.write_bytes(data)
    assert refused > rounds / 3


def test_an_adapters_folder_is_named_as_one(tmp_path):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / name).write_text("{}")
    refusal(tmp_path, "PEFT adapter", ignore=None)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.norm.weight", "nan"),
        ("model.norm.weight", "inf"),
        ("model.embed_tokens.weight", "-inf"),
        ("model.layers.0.self_attn.q_proj.bias", "nan"),
    ],
)
def test_a_float_tensor_that_would_spoil_the_output(saved, name, value, dtype):
    _, folder = saved(family="qwen2")
    folder.change({name: lambda t: t.index_fill(0, torch.tensor(3), float(value))})
    cause = "holds NaN" if value == "nan" else "holds inf"
    refusal(folder.path, "model.safetensors", name, cause, dtype=dtype)
    (damage,) = examine(Checkpoint(folder.path)).damage
    assert name in damage
    assert cause in damage


def test_bounds_masks_and_large_sums_load(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 32)).half()
    model[0].weight.data.fill_(60_000)
    model.register_buffer("limit", torch.tensor(torch.inf))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    qbackends.save(model, tmp_path)
    with pytest.warns(qbackends.QuantWarning, match="'mask'.*holds inf") as caught:
        loaded = qbackends.load(tmp_path, model=model, dtype="auto")
    assert len(caught) == 1
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_one_zero_point_does_not_stand_for_many_groups(saved):
    _, folder = saved("compressed-tensors")
    folder.change({f"{UP}.weight_zero_point": torch.tensor(1, dtype=torch.int32)})
    refusal(folder.path, f"{UP}.weight_zero_point", "shape")
