"""GGUF files. The ``gguf`` package is the other reader and writer; llama.cpp is a partner."""

import copy
import json
import struct
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2.exceptions import SecurityError
from tokenizers import AddedToken
from typer.testing import CliRunner

import qbackends
from gguf_models import FAMILIES, TEMPLATE, TEXT, float_model, tokenizer
from helpers import distance, logits
from qbackends import CheckpointError
from qbackends.cli import app
from qbackends.formats.ggml_blocks import KEPT, TYPES

gguf = pytest.importorskip("gguf")


def random_blocks(name, seed):
    """Rows of random bytes, less the blocks that are not finite, and the package's values."""
    kind, ggml = TYPES[name], gguf.GGMLQuantizationType[name]
    blocks = np.random.default_rng(seed).integers(0, 256, (200, kind.size), dtype=np.uint8)
    if name.endswith("FP4"):
        blocks[:, : kind.multipliers[0].size] %= 127 if name == "NVFP4" else 250
    with np.errstate(all="ignore"):
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, ggml)).all(1)][:48]
    rows = blocks.reshape(6, -1)
    return torch.from_numpy(rows), torch.from_numpy(gguf.dequantize(rows, ggml))


@pytest.mark.parametrize("name", TYPES)
@settings(max_examples=5)
@given(seed=st.integers(0, 999))
def test_any_blocks_give_the_package_s_values_and_go_back_bit_for_bit(name, seed):
    rows, values = random_blocks(name, seed)
    weight = TYPES[name].decode(rows)
    assert torch.equal(weight.dequantize(), values)
    if TYPES[name] in KEPT:
        assert torch.equal(TYPES[name].encode(weight), rows)
        assert sum(t.nbytes for t in weight.tensors().values()) < 1.02 * rows.nbytes


def tensors_of(*files):
    readers = map(gguf.GGUFReader, files)
    return {
        t.name: (t.tensor_type, t.data.shape, t.data.tobytes()) for r in readers for t in r.tensors
    }


def small(family="llama", **changes):
    options = {"head": "q6_k", "embedding": "q8_0", "backend": "reference"}
    return qbackends.apply(float_model(family, **changes), "q4_k", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_comes_back_the_same_and_saves_again_bit_for_bit(tmp_path, family):
    model, first, second = small(family), tmp_path / "first.gguf", tmp_path / "second.gguf"
    assert qbackends.save(model, first, tokenizer=tokenizer()) == "gguf"
    back = qbackends.load(first, backend="reference")
    ids = torch.arange(3, 43)[None]
    assert distance(logits(back, ids), logits(model, ids)) < 1e-5
    assert qbackends.report(back).nbytes < 1.05 * first.stat().st_size + 40_000 * (family == "gpt2")
    qbackends.save(back, second)
    assert tensors_of(first) == tensors_of(second)
    assert qbackends.load_tokenizer(second)(TEXT).input_ids == tokenizer()(TEXT).input_ids


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gemma3"])
def test_a_float_file_opens_and_can_be_quantized(tmp_path, family):
    model, file = float_model(family), tmp_path / "model.gguf"
    qbackends.save(model, file, tokenizer=tokenizer())
    assert distance(logits(qbackends.load(file)), logits(model)) < 1e-5
    rounded = qbackends.load(file, scheme="q8_0", head="q8_0")
    assert distance(logits(rounded), logits(qbackends.apply(model, "q8_0", head="q8_0"))) < 1e-3
    with pytest.raises(qbackends.UsageError, match="would replace the float model"):
        qbackends.save(rounded, file)


@pytest.mark.parametrize("kind", ["bytes", "digits", "pieces"])
def test_the_tokenizer_and_its_template_come_from_the_file(tmp_path, kind):
    qbackends.save(small(), tmp_path, "gguf", tokenizer=tokenizer(kind))
    back = qbackends.load_tokenizer(tmp_path)
    assert back(TEXT).input_ids == tokenizer(kind)(TEXT).input_ids
    plain = TEXT.replace("<|im_end|>", "")
    assert back.decode(back(plain).input_ids, skip_special_tokens=True) == plain
    assert back.chat_template == TEMPLATE
    assert qbackends.load(tmp_path).generation_config.eos_token_id == [2]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q4_K.gguf"
    qbackends.save(small(num_hidden_layers=1), path, tokenizer=tokenizer())
    return path


def rewritten(file, path, values=(), tensors=(), **options):
    """A copy by the package. None drops a value or a tensor, and a tensor is (data, type)."""
    reader, values, tensors = gguf.GGUFReader(file), dict(values), dict(tensors)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", "llama"), **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in values:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, stored in (
        {t.name: (t.data, t.tensor_type) for t in reader.tensors} | tensors
    ).items():
        if stored is not None:
            writer.add_tensor(name, stored[0], raw_dtype=stored[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_shards_open_by_any_name_and_a_missing_one_is_named(file, tmp_path):
    rewritten(file, tmp_path / "tiny-Q4_K.gguf", split_max_tensors=5)
    shards, wanted = sorted(tmp_path.iterdir()), logits(qbackends.load(file))
    for path in (tmp_path, shards[1], f"{tmp_path}:q4_k"):
        assert torch.equal(logits(qbackends.load(path)), wanted)
    shards[2].rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match=f"{shards[2].name}: this shard is missing"):
        qbackends.load(shards[0])
    with pytest.raises(CheckpointError, match="one of 3 shards"):
        qbackends.load(shards[0].rename(tmp_path / "renamed.gguf"))


def test_one_of_several_models_must_be_named(file, tmp_path):
    for name in ("m.Q4_K.gguf", "m.IQ4_K.gguf", "m.Q4_K_M.gguf", "mmproj-Q4_K.gguf"):
        (tmp_path / name).write_bytes(file.read_bytes() if name == "m.Q4_K.gguf" else b"")
    assert qbackends.load(f"{tmp_path}:Q4_K").config.num_hidden_layers == 1
    for path, words in ((tmp_path, "several"), (f"{tmp_path}:Q8_0", "no")):
        with pytest.raises(CheckpointError, match=f"holds {words} GGUF.*m.Q4_K_M.gguf"):
            qbackends.load(path)


@pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")
def test_a_widened_type_is_reported_and_is_saved_from_its_file(file, tmp_path):
    rows = random_blocks("IQ2_XS", 0)[0].numpy().reshape(-1, 74)
    stored = (np.resize(rows, (256, 74)), gguf.GGMLQuantizationType.IQ2_XS)
    model = qbackends.load(
        rewritten(file, tmp_path / "x.gguf", (), {"blk.0.ffn_up.weight": stored})
    )
    (row,) = (row for row in qbackends.report(model).layers if "IQ2_XS" in row.reason)
    assert row.name.endswith("up_proj")
    qbackends.save(model, tmp_path / "out.gguf")
    assert tensors_of(tmp_path / "out.gguf") == tensors_of(tmp_path / "x.gguf")
    model.model.layers[0].mlp.up_proj.weight.data.neg_()
    with pytest.raises(CheckpointError, match="only while it is unchanged"):
        qbackends.save(model, tmp_path / "out.gguf")


Q8_0, UP = gguf.GGMLQuantizationType.Q8_0, "blk.0.ffn_up.weight"
BAD = {
    "its architecture is 'mamba'": ({"general.architecture": "mamba"}, {}),
    "lacks the setting 'llama.block_count'": ({"llama.block_count": None}, {}),
    "'block_count' is 1000000000": ({"llama.block_count": 10**9}, {}),
    "'llama.block_count' is 'two'": ({"llama.block_count": "two"}, {}),
    "'llama.attention.alibi', which we cannot apply": ({"llama.attention.alibi": 8.0}, {}),
    "rms_norm_eps": ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, {}),
    "up_proj.weight' is missing": ({}, {UP: None}),
    "'blk.0.extra.weight' is surplus": ({}, {"blk.0.extra.weight": (np.ones(4, "f"), None)}),
    f"{UP}.*wrong shape": ({}, {UP: (np.zeros((128, 272), np.uint8), Q8_0)}),
    f"128 inputs.*{UP}": ({}, {UP: (np.zeros((256, 136), np.uint8), Q8_0)}),
    f"NaN or inf.*{UP}": ({}, {UP: (np.full((256, 272), 255, np.uint8), Q8_0)}),
    f"'{UP}' has the type I8": ({}, {UP: (np.zeros((256, 256), np.int8), None)}),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_is_named_with_its_cause(file, tmp_path, words):
    with pytest.raises(CheckpointError, match=f"bad.gguf.*{words}"):
        qbackends.load(rewritten(file, tmp_path / "bad.gguf", *BAD[words]))


def after(data, text):
    return data.index(text.encode()) + len(text)


@pytest.mark.parametrize("claim", [1 << 21, 1 << 40, (1 << 64) - 1])
def test_what_a_file_merely_claims_allocates_nothing(file, tmp_path, claim):
    data = file.read_bytes()
    places = [8, 16, 24, after(data, "ggml.tokens") + 8, after(data, "ggml.token_type") + 8]
    for place in [*places, after(data, UP) + 4, after(data, UP) + 12, after(data, UP) + 24]:
        (tmp_path / "x.gguf").write_bytes(
            data[:place] + struct.pack("<Q", claim) + data[place + 8 :]
        )
        tracemalloc.start()
        with pytest.raises(CheckpointError, match=r"x\.gguf is truncated or damaged"):
            qbackends.load(tmp_path / "x.gguf")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * len(data)


def test_an_unknown_type_is_named(file, tmp_path):
    data = bytearray(file.read_bytes())
    data[after(data, UP) + 20] = 200
    (tmp_path / "x.gguf").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{UP}' has the ggml type 200"):
        qbackends.load(tmp_path / "x.gguf")


@given(st.data())
@settings(max_examples=150)
@pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")
def test_a_fuzzed_file_opens_or_gets_our_error(file, tmp_path_factory, data):
    content, path = bytearray(file.read_bytes()), tmp_path_factory.getbasetemp() / "fuzzed.gguf"
    table = after(content, "token_embd.weight")
    keys = [after(content, k) for k in ("count", "length", "base", "token_id", "ggml.model", "pre")]
    near = st.sampled_from([*keys, table, after(content, UP)]).flatmap(
        lambda a: st.integers(a, a + 30)
    )
    places = near | st.integers(0, table + 900)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3)):
        content[place] = byte
    path.write_bytes(content[: data.draw(st.none() | st.none() | st.integers(0, len(content)))])
    try:
        qbackends.load_tokenizer(path)(TEXT)
        found = logits(qbackends.load(path, backend="reference"))
    except CheckpointError as error:
        found = str(error)
    assert "fuzzed.gguf" in found if isinstance(found, str) else found.shape[:2] == (2, 7)


def test_harmless_settings_and_an_unnamed_splitting_rule(file, tmp_path):
    values = {"llama.attention.causal": True, "llama.expert_shared_feed_forward_length": 0}
    old = rewritten(file, tmp_path / "x.gguf", values | {"tokenizer.ggml.pre": None})
    assert torch.equal(logits(qbackends.load(old)), logits(qbackends.load(file)))
    with pytest.warns(qbackends.QuantWarning, match="does not say how to split"):
        assert qbackends.load_tokenizer(old)("1234").tokens()[-1] == "4"


def test_end_tokens_and_named_templates_are_kept(tmp_path):
    model, given = small(), copy.deepcopy(tokenizer())
    model.generation_config.eos_token_id = [2, 77, 78, 79]
    given.chat_template = {"default": TEMPLATE, "tool_use": "tools"}
    with pytest.warns(qbackends.QuantWarning, match=r"\[79\] will not"):
        qbackends.save(model, tmp_path, "gguf", tokenizer=given)
    assert qbackends.load(tmp_path).generation_config.eos_token_id == [2, 77, 78]
    assert qbackends.load_tokenizer(tmp_path).chat_template == given.chat_template


def test_a_tokenizer_that_differs_by_special_tokens_gets_phi3_s_rule_or_a_warning(tmp_path):
    given = copy.deepcopy(tokenizer("pieces"))
    given.add_tokens(
        [AddedToken(t, rstrip=True, normalized=False) for t in ("</s>", "<|im_end|>")], True
    )
    with pytest.warns(qbackends.QuantWarning, match=r"splits ordinary text.*but not"):
        qbackends.save(small(), tmp_path, "gguf", tokenizer=given)
    given.add_tokens([AddedToken("<|endoftext|>", normalized=False)], True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", qbackends.QuantWarning)
        qbackends.save(small(), tmp_path, "gguf", tokenizer=given)
    assert qbackends.load_tokenizer(tmp_path)(TEXT).input_ids == given(TEXT).input_ids


@pytest.mark.filterwarnings("ignore:vLLM")
def test_the_original_file_gives_its_tokenizer_only_while_it_is_unchanged(file, tmp_path):
    model = qbackends.load(path := rewritten(file, tmp_path / "x.gguf"))
    for _ in range(2):
        qbackends.save(model, path)
    qbackends.save(model, tmp_path / "floats", "float")
    assert distance(logits(qbackends.load(tmp_path / "floats")), logits(model)) < 0.03
    assert (
        qbackends.load_tokenizer(tmp_path / "floats")(TEXT).input_ids == tokenizer()(TEXT).input_ids
    )
    qbackends.save(small(), path, tokenizer=tokenizer("pieces"))
    with pytest.raises(CheckpointError, match=r"moved or replaced\. Pass tokenizer="):
        qbackends.save(model, tmp_path / "y.gguf")


def test_a_template_runs_in_the_sandbox(file, tmp_path):
    template = {"tokenizer.chat_template": "{{ ''.__class__.__mro__[1].__subclasses__() }}"}
    found = qbackends.load_tokenizer(rewritten(file, tmp_path / "x.gguf", template))
    with pytest.raises(SecurityError):
        found.apply_chat_template([{"role": "user", "content": "hi"}])


REFUSED = {
    "no GGUF type holds int4-g128": lambda: qbackends.apply(float_model(), "int4", head="q8_0"),
    "head='q8_0'": lambda: qbackends.apply(float_model(), "q4_k"),
    "multiple of 256": lambda: small(intermediate_size=96),
    "sliding window": lambda: small("mistral", sliding_window=16),
    "'hidden_act' is 'gelu'": lambda: small(hidden_act="gelu"),
    "query_pre_attn_scalar": lambda: small("gemma2", query_pre_attn_scalar=32),
    "norm_topk_prob": lambda: small("qwen3_moe", norm_topk_prob=False),
    "mlp_only_layers": lambda: small("qwen3_moe", mlp_only_layers=[0]),
    "rotary settings": lambda: small(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "has 440 tokens": lambda: small(vocab_size=100),
    "a scale for each row": lambda: qbackends.apply(float_model(), "nvfp4", head=None),
    "would split text differently": small,
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_gguf_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, words):
    (path := tmp_path / "model.gguf").write_text("older")
    given = tokenizer("odd" if "split" in words else "bytes")
    with pytest.raises(CheckpointError, match=f"cannot hold.*{words}"):
        qbackends.save(REFUSED[words](), path, tokenizer=given)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["older"]


def test_every_command_takes_and_writes_it(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    float_model().save_pretrained(source := tmp_path / "float")
    tokenizer().save_pretrained(source)
    (text := tmp_path / "text.txt").write_text(TEXT * 60)
    file, folder, again = tmp_path / "out/q.gguf", tmp_path / "folder", tmp_path / "again.gguf"
    run("quantize", source, file, "--scheme", "q4_k", "--calibration", text, "--length", 64)
    assert json.loads(run("inspect", file, "--json"))["quantized"]["q4_k"]["count"] == 14
    assert run("generate", file, "Hello", "--max-new-tokens", 3)
    assert "KL" in run("eval", file, "--reference", source, "--data", text, "--length", 64)
    run("convert", file, folder)
    assert torch.equal(logits(qbackends.load(folder)), logits(qbackends.load(file)))
    run("convert", folder, again)
    assert tensors_of(again) == tensors_of(file)
    assert qbackends.load_tokenizer(again)(TEXT).input_ids == tokenizer()(TEXT).input_ids
