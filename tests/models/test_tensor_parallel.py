"""Two real gloo processes against one."""

from pathlib import Path

import pytest
import torch

import helpers
import qbackends
from helpers import distance, layers, logits, run_ranks, tiny, token_ids


def base(name):
    model = tiny(
        tie_word_embeddings=name == "tied",
        attention_bias=True,
        intermediate_size=72 if name == "odd" else 192,
    )
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name in ("tied", "untied", "odd"):
        base(name).save_pretrained(folder / name)
        qbackends.apply(base(name), "int4-g32").save_pretrained(folder / f"{name}-int4")
    script = Path(__file__).with_name("tensor_parallel_rank.py")
    result = run_ranks(script, folder, path=Path(helpers.__file__).parent)
    assert result.returncode == 0, result.stderr
    return [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("key", "name", "scheme", "backend"),
    [
        (None, "tied", "int4-g32", "reference"),
        (None, "untied", "int4-g32", "cpu"),
        (None, "untied", "int4-g64", "reference"),  # the split cuts these groups in two
        (None, "tied", "int8", "cpu"),
        ("config", "tied", "int4-g32", "reference"),
        (("saved", "tied"), "tied", "int4-g32", "reference"),
        (("saved", "untied"), "untied", "int4-g32", "reference"),
    ],
)
def test_each_rank_holds_half_and_answers_like_one_process(ranks, key, name, scheme, backend):
    model = qbackends.apply(base(name), scheme, backend=backend)
    embedded = torch.ones(1, 3, 64, requires_grad=True)
    model(inputs_embeds=embedded).logits.square().sum().backward()
    tokens = model.generate(token_ids(), max_new_tokens=4, do_sample=False)
    codes = sum(layer.in_features * layer.out_features for layer in layers(model).values())
    # The cpu backend rounds its inputs, and a last-bit change in a sum can move one a whole step.
    bound = 1e-5 if backend == "reference" else 5e-3
    for rank in ranks:
        seen = rank[key or (name, scheme, backend)]
        assert distance(seen["logits"], logits(model)) < bound
        assert distance(seen["gradient"], embedded.grad) < 10 * bound
        assert torch.equal(seen["tokens"], tokens)
        assert (seen["codes"], seen["backends"]) == (codes // 2, {backend})


def test_every_rank_refuses_a_split_that_shreds_groups(ranks):
    for rank in ranks:
        assert "mlp.down_proj" in rank["cut"]
        assert "cuts the groups" in rank["cut"]


def test_a_shard_is_not_saved_as_a_model(ranks):
    for rank in ranks:
        assert "single process" in rank["save"]
