"""What a decoder must know of torch's hooks, and of transformers' ``forward`` and ``generate``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache, wraps
from types import BuiltinFunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

MODELING_FUNCTIONS = {
    *("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
}
"""The functions of a modeling file that a decoder takes the place of."""
LOOP_METHODS = (
    *("_sample", "_prefill", "_update_model_kwargs_for_generation"),
    *("prepare_inputs_for_generation", "__call__"),
)
"""The methods of a model that our loop takes the place of."""
IDLE_ARGUMENTS = ("tokenizer", "assistant_tokenizer")
"""``generate`` passes these on to ``forward``, which does not read them."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")
_CACHE_NAMES = ("cache", "past_key_values")


@cache
def missing() -> str | None:
    """What the installed torch or transformers lacks, if anything."""
    import transformers

    if transformers.__version__.startswith("4."):
        return "decoders need transformers 5"
    needed = {
        nn.Module(): _HOOKS,
        torch_module: _GLOBAL_HOOKS,
        transformers.GenerationMixin: ("_sample",),
        transformers.PreTrainedConfig: ("_attn_implementation",),
    }
    for owner, names in needed.items():
        for name in names:
            if not hasattr(owner, name):
                return f"this torch or transformers has no {name}; upgrade qbackends"
    return None


def has_hooks(module: nn.Module) -> bool:
    """transformers leaves hooks of its own for ``output_hidden_states``, idle in other calls."""
    hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
    is_compiled = vars(module).get("_compiled_call_impl") is not None
    return is_compiled or any(
        getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks
    )


def has_global_hooks() -> bool:
    return any(getattr(torch_module, name) for name in _GLOBAL_HOOKS)


def dicts_of(module: nn.Module) -> list[dict[Any, Any]]:
    """The dictionaries that hold all that a module's forward depends on."""
    names = ("_modules", "_parameters", "_buffers", *_HOOKS)
    return [vars(module), *(found for name in names if type(found := vars(module)[name]) in _DICTS)]


_DICTS = (dict, type(nn.Module()._forward_hooks))


def _attention_registries() -> tuple[Any, Any]:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS


def global_objects() -> list[Any]:
    """The same for every module at once: global hooks, and what computes attention and masks."""
    dicts = [getattr(torch_module, name) for name in _GLOBAL_HOOKS]
    for registry in _attention_registries():
        dicts += registry._global_mapping, registry._local_mapping
    values = [value for found in dicts for value in found.values()]
    return [*values, nn.functional.scaled_dot_product_attention]


def attention_obstacle(config: Any) -> str | None:
    """Why the attention that ``config`` asks for is not plain causal attention."""
    name = config._attn_implementation
    functions = [registry[name] for registry in _attention_registries() if name in registry]
    homes = [getattr(function, "__globals__", {}).get("__name__", "") for function in functions]
    if name not in ("sdpa", "eager") or not all(h.startswith("transformers.") for h in homes):
        return f"its attention or mask {name!r} is not transformers' own sdpa or eager"
    if (
        name == "sdpa"
        and type(nn.functional.scaled_dot_product_attention) is not BuiltinFunctionType
    ):
        return "torch's scaled_dot_product_attention has been patched"
    if not getattr(config, "is_causal", True) or getattr(
        config, "use_bidirectional_attention", False
    ):
        return "its attention is not causal"
    return None


def applies_softcap(config: Any) -> bool:
    """transformers' sdpa leaves the cap on attention scores out."""
    return bool(config._attn_implementation == "eager")


def has_plain_gate(experts: Any) -> bool:
    """Whether experts compute ``activation(gate) * up`` from two halves, and nothing more."""
    gate = getattr(experts._apply_gate, "__name__", None)
    is_plain = gate == "_default_apply_gate" and experts.has_gate and experts.is_concatenated
    return bool(is_plain and not getattr(experts, "has_post_expert_norm", False))


@cache
def _cache_name() -> str:
    from transformers.modeling_outputs import BaseModelOutputWithPast

    return next(f.name for f in fields(BaseModelOutputWithPast) if f.name in _CACHE_NAMES)


def cache_argument(cache: Any) -> dict[str, Any]:
    """The argument that gives ``generate`` a cache."""
    return {_cache_name(): cache}


def has_cache(arguments: Mapping[str, Any]) -> bool:
    return any(arguments.get(name) is not None for name in _CACHE_NAMES)


def pop_cache(arguments: dict[str, Any]) -> Any:
    """The cache among a call's arguments, under either of the names that it has had."""
    name = next((name for name in _CACHE_NAMES if arguments.get(name) is not None), "")
    return arguments.pop(name, None)


def plain_forward(body: Any, kind: Any, x: Tensor, positions: Tensor, cache: Any) -> Tensor:
    """The last hidden state by the ``forward`` of ``kind``, whatever else the config asks for."""
    hidden: Tensor = kind.forward(
        body,
        inputs_embeds=x,
        position_ids=positions,
        use_cache=True,
        output_attentions=False,
        output_hidden_states=False,
        **{_cache_name(): cache},
    )[0]
    return hidden


def body_output(config: Any, hidden: Any, cache: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

    has_router = hasattr(config, "output_router_logits")
    kind = MoeModelOutputWithPast if has_router else BaseModelOutputWithPast
    return kind(last_hidden_state=hidden, **{_cache_name(): cache})


def generate_output(sequences: Any, cache: Any) -> Any:
    from transformers.generation import GenerateDecoderOnlyOutput

    return GenerateDecoderOnlyOutput(sequences=sequences, **{_cache_name(): cache})


def mask_length(settings: Any, mask: Tensor | None) -> int | None:
    """How many tokens the mask covers. ``generate`` drops a mask of ones, but notes its length."""
    return getattr(settings, "_mask_length", None) if mask is None else mask.shape[-1]


def pad_token(settings: Any) -> int:
    return int(settings._pad_token_tensor)


class SampleCall(NamedTuple):
    """What ``generate`` hands to its loop. ``arguments`` are for the model's ``forward``."""

    ids: Tensor
    processors: Sequence[Any]
    criteria: Sequence[Any]
    settings: Any
    streamer: Any
    arguments: Mapping[str, Any]


def with_sample(kind: Any, sample: Callable[[Any, SampleCall], Any]) -> type:
    """A subclass of ``kind`` whose loop is ``sample``, unless that returns None."""

    @wraps(kind._sample)
    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        given = (input_ids, logits_processor, stopping_criteria, generation_config)
        result = None if synced_gpus else sample(self, SampleCall(*given, streamer, arguments))
        if result is None:
            return kind._sample(
                self, *given, synced_gpus=synced_gpus, streamer=streamer, **arguments
            )
        return result

    return type(kind.__name__, (kind,), {"_sample": _sample, "__module__": kind.__module__})
