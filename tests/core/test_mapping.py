"""Schemes chosen by a mapping of name patterns."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import qbackends
from qbackends import QuantWarning, Scheme, UsageError
from qbackends.model.request import Rules, matches, parse_scheme


def llama(tied=False):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config)


def schemes(model):
    return {row.name: row.scheme for row in qbackends.report(model).layers}


def test_the_first_match_wins_and_a_star_leaves_the_head_and_table_alone():
    mapping = {"layers.1": "int3", "*.down_proj": Scheme(6, 32), "k_proj": None, "*": "int4"}
    found = schemes(qbackends.apply(llama(), mapping))
    assert found["model.layers.1.mlp.down_proj"] == "int3-g64"
    assert found["model.layers.0.mlp.down_proj"] == "int6-g32-sym"
    assert found["model.layers.0.mlp.up_proj"] == "int4-g64"
    assert found["model.layers.0.self_attn.k_proj"] is None
    assert (found["lm_head"], found["model.embed_tokens"]) == ("int8", None)


def test_a_key_may_name_the_head_or_a_table_and_an_argument_outranks_it():
    mapping = {"lm_head": "int6", "embed_tokens": "int3", "model": "int4"}
    found = schemes(qbackends.apply(llama(), mapping))
    assert (found["lm_head"], found["model.embed_tokens"]) == ("int6-g64", "int3-g64")
    found = schemes(qbackends.apply(llama(), mapping, head=None, embedding="int8"))
    assert (found["lm_head"], found["model.embed_tokens"]) == (None, "int8")
    found = schemes(qbackends.apply(llama(tied=True), {"embed_tokens": "int5", "*": "int4"}))
    assert found["lm_head"] == found["model.embed_tokens"] == "int5-g64"


@pytest.mark.parametrize("tied", [False, True])
def test_a_reports_plan_keeps_an_embedding_float(tied):
    model = qbackends.apply(llama(tied), "int4", skip="embed_tokens")
    plan = qbackends.report(model).plan
    assert plan["model.embed_tokens"] is None
    assert schemes(qbackends.apply(llama(tied), plan)) == schemes(model)


def test_unmatched_keys_and_layers_are_reported():
    with pytest.warns(QuantWarning, match="'down_prj' matched no module"):
        model = qbackends.apply(llama(), {"down_prj": "int6", "up_proj": "int4"})
    rows = {row.name: row for row in qbackends.report(model).layers}
    assert rows["model.layers.0.mlp.down_proj"].reason == "no key of the scheme matches it"


@pytest.mark.parametrize("mapping", [{"*": "int7"}, {"*": 4}, {"*": ["int4"]}, {3: "int4"}])
def test_a_bad_mapping_is_refused(mapping):
    with pytest.raises(UsageError, match=r"'\*': Unknown scheme|key 3 is not"):
        qbackends.apply(llama(), mapping)


def test_load_and_from_pretrained_take_one(tmp_path):
    llama().save_pretrained(tmp_path)
    mapping = {"lm_head": "int6", "q_proj": None, "*": Scheme(4, 32, False)}
    wanted, config = schemes(qbackends.apply(llama(), mapping)), qbackends.QuantConfig(mapping)
    assert schemes(qbackends.load(tmp_path, scheme=mapping)) == wanted
    auto = transformers.AutoModelForCausalLM
    assert schemes(auto.from_pretrained(tmp_path, quantization_config=config)) == wanted
    explicit = qbackends.QuantConfig(mapping, head="int8")
    assert (
        schemes(auto.from_pretrained(tmp_path, quantization_config=explicit))["lm_head"] == "int8"
    )
    assert json.loads(json.dumps(config.to_dict()))["scheme"] == mapping | {"*": "int4-g32"}


NAMES = st.lists(st.sampled_from(["a", "b", "0"]), min_size=1, max_size=4).map(".".join)
PATTERNS = st.lists(st.sampled_from(["a", "b", "0", "*", "[ab]"]), min_size=1, max_size=3)


@given(st.lists(PATTERNS.map(".".join), unique=True), NAMES)
def test_looking_keys_up_finds_what_trying_each_does(patterns, name):
    first = next((pattern for pattern in patterns if matches(pattern, name)), None)
    assert Rules(dict.fromkeys(patterns)).find([name]) == first


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_file_reads_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "Plan.JSON").write_text('{\r\n"a": "int4", "b": null}\r\n', encoding)
    assert parse_scheme(str(path)) == {"a": "int4", "b": None}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": "int4",}', "line 1"),
        ('["int4"]', "not an object"),
        ('{"a": "int4", "a": "int6"}', "'a' twice"),
        ('{"a": "int7"}', "For 'a': Unknown scheme"),
        ("[" * 100_000, "Recursion"),
    ],
    ids=range(5),
)
def test_a_bad_plan_file_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "plan.json").write_text(text)
    with pytest.raises(UsageError, match=rf"plan\.json.*{cause}"):
        parse_scheme(str(path))
