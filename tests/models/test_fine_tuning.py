import peft
import pytest
import torch
import transformers

import qbackends
from helpers import BACKENDS, dequantized_twin, distance, logits, tiny, token_ids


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
