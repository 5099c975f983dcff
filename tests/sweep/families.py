"""A float model of each family, and the calls that the sweep makes on it."""

import torch
import transformers
from configs import tiny_config
from torch import nn
from transformers.models.auto import modeling_auto

BYTE_LIMIT = 200 << 20
TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def build(family, task):
    """A seeded tiny model in which every layer moves the logits."""
    model_class = getattr(transformers, TASKS[task][family])
    config = tiny_config(family, model_class.config_class)
    if task == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        outline = model_class._from_config(config, dtype=torch.float32)
    sizes = {n: t.nbytes for n, t in (*outline.named_parameters(), *outline.named_buffers())}
    if sum(sizes.values()) > BYTE_LIMIT:
        raise MemoryError(f"its config does not shrink: {max(sizes, key=sizes.get)}")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).eval()
    # Many families start with zero biases, gates or projections, which would hide a fault.
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_floating_point():
                continue
            if name.endswith("bias") or not parameter.any():
                parameter.normal_(0, 0.1)
            elif isinstance(module, nn.Linear | transformers.Conv1D) or name.endswith("_proj"):
                parameter.normal_(0, 0.08)
    return model


def _prompt(model):
    """Token ids, and whatever else the family cannot run without."""
    config, generator = model.config, torch.Generator().manual_seed(1)
    rows = 2 * getattr(model, "num_codebooks", 1)
    ids = torch.randint(4, 100, (rows, 8), generator=generator)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids[:2])}
    if config.model_type == "voxtral_realtime":
        shape = 2, config.audio_config.num_mel_bins, 8 * config.audio_length_per_tok
        inputs["input_features"] = torch.randn(shape, generator=generator)
    if hasattr(config, "backbone_hidden_size"):  # a drafter reads another model's states
        states = torch.randn(2, 2, 2, 8, 16, generator=generator).unbind()
        inputs = {
            "inputs_embeds": torch.randn(
                2, 1, 2 * config.backbone_hidden_size, generator=generator
            ),
            "shared_kv_states": dict.fromkeys(config.text_config.layer_types, states),
        }
    return inputs


def forward(model):
    """Logits as [positions, vocabulary]."""
    inputs = _prompt(model)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(1)
    torch.manual_seed(0)  # some families draw random numbers even in eval mode
    return model(**inputs).logits.flatten(0, -2)


def generate(model, use_cache):
    """The logits of three greedy steps."""
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False, "num_beams": 1}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    if not use_cache:
        options["use_cache"] = False
    torch.manual_seed(0)
    output = model.generate(
        **_prompt(model), **options, return_dict_in_generate=True, output_logits=True
    )
    return torch.cat(output.logits)
