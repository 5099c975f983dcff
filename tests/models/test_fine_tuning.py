import copy
import warnings
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import helpers
import qbackends
from helpers import BACKENDS, dequantized_twin, distance, logits, run_ranks, tiny, token_ids


def lora(model, **settings):
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(model, config)


def loss(model):
    return model(token_ids(), labels=token_ids()).loss


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_gradients_are_those_of_the_dequantized_model(family):
    model = qbackends.apply(tiny(family), "int4", backend="reference")
    gradients = []
    for base in (dequantized_twin(tiny(family), model), model):
        adapted = lora(base).eval()
        loss(adapted).backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in adapted.parameters() if p.requires_grad])
        )
    assert distance(*gradients) < 1e-4


@pytest.mark.parametrize("backend", [*BACKENDS, "bitsandbytes"])
@pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")
def test_trainer_with_checkpointing_then_save_reload_and_merge(backend, tmp_path):
    def base():
        scheme = "int8" if backend == "bitsandbytes" else "int4"
        return qbackends.apply(tiny(tie_word_embeddings=True), scheme, backend=backend)

    model, untrained = lora(base()), logits(base())
    before = loss(model)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=8,
        learning_rate=0.01,
        gradient_checkpointing=True,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in token_ids()]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert loss(model.eval()) < 0.8 * before
    reloaded = peft.PeftModel.from_pretrained(base(), tmp_path / "checkpoint-8")
    assert torch.equal(logits(reloaded), logits(model))
    merged = reloaded.merge_and_unload()
    assert distance(logits(merged) - untrained, logits(model) - untrained) < 0.25
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(qbackends.load(tmp_path / "merged", backend=backend)), logits(merged))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_an_adapter_that_is_smaller_than_a_step(safe_merge):
    model = lora(qbackends.apply(tiny(), "int4", backend="reference"))
    untrained = logits(model)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    adapted = logits(model)
    with pytest.warns(qbackends.QuantWarning, match="now use int8"):
        merged = model.merge_and_unload(safe_merge=safe_merge)
    assert distance(logits(merged) - untrained, adapted - untrained) < 0.25


def test_apply_after_lora_leaves_the_adapter_trainable():
    model = lora(tiny())
    trainable = [p for p in model.parameters() if p.requires_grad]
    loss(qbackends.apply(model)).backward()
    assert isinstance(
        model.base_model.model.model.layers[0].mlp.up_proj.base_layer, qbackends.Linear
    )
    assert all(parameter.grad is not None for parameter in trainable)


def test_dora_and_kbit_preparation_work():
    model = peft.prepare_model_for_kbit_training(qbackends.apply(tiny().bfloat16()))
    expected = logits(model)
    assert distance(logits(lora(model, use_dora=True)), expected) < 0.01


def test_a_task_head_is_trained_saved_and_reloaded(tmp_path):
    def base():
        torch.manual_seed(0)
        config = transformers.RobertaConfig(
            vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2
        )
        return transformers.RobertaForSequenceClassification(config)

    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
    model, plain = (peft.get_peft_model(m, config) for m in (qbackends.apply(base()), base()))
    assert trainable(model).keys() == trainable(plain).keys()
    for parameter in trainable(model).values():
        parameter.data.normal_(std=0.1)
    model.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(qbackends.apply(base()), tmp_path)
    assert torch.equal(logits(reloaded), logits(model.eval()))


@pytest.mark.parametrize("names", [["lm_head", "embed_tokens"], ["lm_head"], ["embed_tokens"]])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_table_in_modules_to_save_is_trained(names, tmp_path):
    settings = {"modules_to_save": names}
    quantized = qbackends.apply(tiny(tie_word_embeddings=True), backend="reference")
    expected = logits(quantized)
    model, plain = (lora(m, **settings) for m in (quantized, tiny(tie_word_embeddings=True)))
    assert distance(logits(model), expected) < 1e-5
    assert trainable(model).keys() == trainable(plain).keys()
    loss(model).backward()
    assert all(p.grad.any() for name, p in trainable(model).items() if "lora" not in name)
    torch.optim.SGD(trainable(model).values(), 0.1).step()
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert distance(logits(qbackends.load(tmp_path, backend="reference")), logits(merged)) < 1e-5


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def test_unmerging_is_never_silent():
    model = lora(qbackends.apply(tiny(), "int4"), init_lora_weights=False, lora_alpha=64)
    model.merge_adapter()
    with pytest.warns(qbackends.QuantWarning, match="does not restore it"):
        model.unmerge_adapter()


def tied_pair(family="llama", **options):
    original = tiny(family, tie_word_embeddings=True)
    model = qbackends.apply(copy.deepcopy(original), backend="reference", **options)
    return model, dequantized_twin(original, model)


def train(model, steps=4):
    optimizer, losses = torch.optim.Adam(trainable(model).values(), 0.02), []
    for _ in range(steps):
        losses.append(value := loss(model.eval()))
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


TIED_CONFIGS = {
    "tokens": lambda: peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=TOKENS),
    "tokens alone": lambda: peft.TrainableTokensConfig(token_indices=TOKENS),
    "in full": lambda: peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "embedding in full": lambda: peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["embed_tokens"]
    ),
    "lora": lambda: peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True),
    "head": lambda: peft.LoraConfig(target_modules=["lm_head"]),
}
TOKENS = token_ids()[0, :4].tolist()


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize("kind", TIED_CONFIGS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tied_table_trains_loads_and_merges_as_in_float(family, kind, tmp_path):
    adapted = []
    for base in tied_pair(family):
        torch.manual_seed(2)
        adapted.append(peft.get_peft_model(base, TIED_CONFIGS[kind]()))
    assert trainable(adapted[0]).keys() == trainable(adapted[1]).keys()
    torch.testing.assert_close(*map(train, adapted), rtol=1e-3, atol=1e-3)
    for number, model in enumerate(adapted):
        model.save_pretrained(tmp_path / str(number))
        for base in tied_pair(family):
            reloaded = peft.PeftModel.from_pretrained(base, tmp_path / str(number))
            assert distance(logits(reloaded), logits(model)) < 1e-4
    ours, theirs = (model.merge_and_unload() for model in adapted)
    assert distance(logits(ours), logits(theirs)) < 0.03
    assert ours.config.tie_word_embeddings == theirs.config.tie_word_embeddings


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BartForConditionalGeneration"])
def test_peft_finds_the_same_ties_as_in_float(name):
    kind = getattr(transformers, name)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = kind.config_class(vocab_size=96, decoder_layers=1, decoder_attention_heads=2, **sizes)

    def wrapped(model):
        settings = peft.LoraConfig(target_modules=["query", "fc1"], trainable_token_indices=[5])
        model = peft.get_peft_model(model, settings)
        return {name for name, _ in model.named_modules() if name.endswith("token_adapter")}

    assert wrapped(qbackends.apply(kind(config))) == wrapped(kind(config))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("how", ["target", "asked", "resized"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_holds_the_head_loads_on_the_float_model(is_tied, how, tmp_path):
    tiny(tie_word_embeddings=is_tied).save_pretrained(tmp_path / "float")

    def base(**options):
        model = qbackends.load(tmp_path / "float", backend="reference", **options)
        model.resize_token_embeddings(100 if how == "resized" else None)
        return model

    only_head = {"scheme": lambda name, module: None}
    targets = ["lm_head"] if how == "target" else ["q_proj"]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(base(**only_head), config)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=how == "asked" or "auto")
    for options in ({}, only_head):
        reloaded = peft.PeftModel.from_pretrained(base(**options), tmp_path / "adapter")
        assert distance(logits(reloaded), logits(model)) < 0.01


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_an_adapter_that_rewrites_the_base_says_what_was_lost(method):
    with pytest.warns(qbackends.QuantWarning, match=r"about \d+%.*to the float model, then"):
        lora(qbackends.apply(tiny(), "int4", head=None), init_lora_weights=method)
    with warnings.catch_warnings():
        warnings.simplefilter("error", qbackends.QuantWarning)
        model = qbackends.apply(lora(tiny(), init_lora_weights=method), "int8", head=None)
    assert distance(logits(model), logits(tiny())) < 0.03


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("gpt2", {}), ("gpt2", {"use_dora": True})]
)
@pytest.mark.filterwarnings("error::qbackends.QuantWarning")
def test_qlora_merges_with_no_loss_and_opens_anywhere(family, settings, tmp_path):
    model = lora(qbackends.apply(tiny(family), "int4", backend="reference"), **settings)
    train(model)
    expected, names = logits(model), trainable(model).keys()
    with pytest.raises(qbackends.CheckpointError, match=r"dequantize\(model\)\.merge_and_unload"):
        qbackends.save(model, tmp_path)
    assert trainable(qbackends.dequantize(model)).keys() == names
    assert distance(logits(model), expected) < 1e-5
    qbackends.save(model.merge_and_unload(), tmp_path, "float")
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert distance(logits(opened), expected) < 1e-5


def test_experts_with_adapters_are_stacked_again_after_the_merge(tmp_path):
    base = qbackends.apply(
        tiny("qwen3_moe", num_experts=3, num_experts_per_tok=2), backend="reference"
    )
    config = peft.LoraConfig(target_modules=r".*experts\.\d\.down_proj", init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    expected = logits(model)
    with pytest.warns(qbackends.QuantWarning, match="again after merge_and_unload"):
        merged = qbackends.dequantize(model).merge_and_unload()
    assert qbackends.save(merged, tmp_path / "streamed") == "float"
    merged.save_pretrained(tmp_path / "unstacked")
    qbackends.dequantize(merged).save_pretrained(tmp_path / "theirs")
    for folder in tmp_path.iterdir():
        assert distance(logits(type(merged).from_pretrained(folder)), expected) < 1e-5


def test_the_state_dict_of_a_peft_model_stays_packed_and_exact(tmp_path):
    base = tiny(tie_word_embeddings=True)
    model = lora(qbackends.apply(base, "int4", head="int4", calibration=token_ids(8, 32)))
    other = lora(qbackends.apply(tiny(tie_word_embeddings=True)))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "state")
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "state"))
    assert torch.equal(logits(other), logits(model))


def test_a_linear_layer_that_ln_tuning_copies_is_trained():
    config = peft.LNTuningConfig(target_modules=["q_proj"])
    model, plain = (peft.get_peft_model(m, config) for m in (qbackends.apply(tiny()), tiny()))
    assert trainable(model).keys() == trainable(plain).keys()


def test_transformers_own_adapters(tmp_path):
    model = qbackends.apply(tiny(), "int4")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    other = qbackends.apply(tiny(), "int4")
    other.load_adapter(tmp_path)
    assert torch.equal(logits(other), logits(model))


_SHARDED_TRAINING = """
import sys
import peft, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
import qbackends
from helpers import tiny, token_ids

def build(family, shard, scheme="int4"):
    model = tiny(family, tie_word_embeddings=True, attention_bias=True, num_local_experts=2)
    qbackends.apply(model, scheme, backend="cpu")
    torch.manual_seed(2)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"]))
    for module in (*model.base_model.model.model.layers, model) if shard else ():
        fully_shard(module, mesh=mesh)
    return model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)

def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        losses.append(model(token_ids(), labels=token_ids()).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()

dist.init_process_group("gloo")
mesh = dist.init_device_mesh("cpu", (2,))
for family in ("llama", "mixtral"):
    alone, sharded = train(*build(family, False), 5), build(family, True)
    torch.testing.assert_close(train(*sharded, 3), alone[:3], rtol=1e-3, atol=0)
    folder = f"{sys.argv[1]}/{family}"
    dcp.save(dict(zip("mo", get_state_dict(*sharded))), checkpoint_id=folder)
    resumed = build(family, True)
    resumed[0].base_model.model.model.layers[0].self_attn.k_proj.weight.data.zero_()
    state = dict(zip("mo", get_state_dict(*resumed)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    torch.testing.assert_close(train(*resumed, 2), alone[3:], rtol=1e-3, atol=0)
    options = StateDictOptions(full_state_dict=True)
    build(family, False)[0].load_state_dict(get_model_state_dict(resumed[0], options=options))
dist.destroy_process_group()
"""


def test_lora_under_fully_shard_with_distributed_checkpoints(tmp_path):
    (tmp_path / "train.py").write_text(_SHARDED_TRAINING)
    result = run_ranks(tmp_path / "train.py", tmp_path, path=Path(helpers.__file__).parent)
    assert result.returncode == 0, result.stderr[-3000:]
