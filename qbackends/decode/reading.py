"""Read a ``DecoderSpec`` from a model's modules, and decline anything that it would not express."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..integrations import decoding as hf
from ..integrations.pytorch import is_plain
from ..nn.experts import Experts
from ..nn.joined import Joined
from ..nn.linear import Linear
from .families import Family
from .guard import Declined, check_untouched
from .interface import Block, DecoderSpec, Mlp, Norm, Part
from .rotary import Rotary

_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), "gelu_tanh"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
}


def parts_of(module: Any, name: str) -> tuple[Part, ...]:
    """The parts of a linear layer, quantized or not."""
    if type(module) not in (Joined, Linear, nn.Linear):
        raise Declined(f"{name} is a {_class_name(module)}, not a plain linear layer")
    check_untouched(module, name)
    if type(module) is Joined:
        return tuple(part for layer in module for part in parts_of(layer, name))
    if type(module) is Linear:
        check_untouched(module.kernel, name, is_kernel=True)
        return (Part(module.kernel, _values(module.bias, name), module.perm),)
    return (Part(_values(module.weight, name), _values(module.bias, name)),)


def _values(tensor: Any, name: str) -> Any:
    """A parameter's memory, which is then kept alive. Edits in place reach the decoder."""
    if tensor is not None and not (isinstance(tensor, Tensor) and is_plain(tensor.detach())):
        raise Declined(f"{name} holds a {_class_name(tensor)}, not a plain tensor")
    return None if tensor is None else tensor.detach()


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


class Reader:
    """Reads the body of one model: everything between its embedding and its head."""

    def __init__(self, body: Any, family: Family) -> None:
        self.body, self.family, self.config = body, family, body.config
        self.names = {m: f"{family.body}.{name}" for name, m in body.named_modules()}
        self.shared: dict[str, Any] = {}
        self.rotary = Rotary(self.own(body.rotary_emb), family.rotary_by_layer_type)

    def spec(self, head: tuple[Part, ...]) -> DecoderSpec:
        body, config, family = self.body, self.config, self.family
        if (attention := hf.attention_obstacle(config)) is not None:
            raise Declined(attention)
        for module, name in self.names.items():
            if isinstance(module, nn.Dropout):
                check_untouched(module, name)
            if module.training and any(getattr(module, key, 0) for key in _TRAINING_ONLY):
                raise Declined(f"{name} is in training mode; call model.eval()")
        layers = list(body.layers)
        if not 0 < len(layers) == config.num_hidden_layers:
            raise Declined("config.num_hidden_layers is not the number of blocks")
        blocks = tuple(self.block(layer, index) for index, layer in enumerate(layers))
        norm = self.norm(getattr(body, family.norm))
        return DecoderSpec(
            blocks,
            norm,
            head,
            dtype=norm.weight.dtype,
            rotary_tables=len(self.rotary.layer_types),
            rotary_width=self.rotary.width,
            rotates_neighbours=family.rotates_neighbours,
            interleaves_qkv=family.interleaves_qkv,
            **self.shared,
        )

    def own(self, module: nn.Module) -> Any:
        """``module``, if it is of a class from the family's own file and nobody has changed it."""
        if type(module).__module__ != type(self.body).__module__:
            raise Declined(f"{self.names[module]} is a {_class_name(module)}")
        check_untouched(module, self.names[module])
        return module

    def share(self, module: nn.Module, **settings: Any) -> None:
        """Note fields of the spec, which must be the same in every block."""
        for key, value in settings.items():
            if self.shared.setdefault(key, value) != value:
                raise Declined(f"{self.names[module]} differs from earlier blocks in its {key}")

    def projection(self, owner: nn.Module, *names: str) -> tuple[Part, ...]:
        layers = [getattr(owner, name) for name in names]
        return tuple(part for layer in layers for part in parts_of(layer, self.names[layer]))

    def norm(self, module: Any) -> Norm:
        name = self.names[module]
        if type(module) is nn.LayerNorm and module.weight is not None:
            check_untouched(module, name)
            return Norm(
                _values(module.weight, name), module.eps, 0, _values(module.bias, name), True
            )
        offset = self.family.norm_offset
        eps = self.own(module).eps if offset else self.own(module).variance_epsilon
        return Norm(_values(module.weight, name), eps, offset)

    def block(self, layer: Any, index: int) -> Block:
        family, config = self.family, self.config
        attention = self.own(getattr(self.own(layer), family.attention))
        if not attention.is_causal or attention.layer_idx != index:
            raise Declined(f"{self.names[attention]} is not causal, or has another's layer_idx")
        qkv, out = self.projection(attention, *family.qkv), self.projection(attention, family.out)
        width = getattr(attention, "head_dim", None) or attention.head_size
        heads = out[0].shape[1] // width
        is_capped = family.caps_attention and hf.applies_softcap(config)
        self.share(
            attention,
            head_width=width,
            heads=heads,
            kv_heads=(sum(part.shape[0] for part in qkv) // width - heads) // 2,
            attention_cap=(is_capped and attention.attn_logit_softcapping) or 0,
            is_parallel=getattr(layer, "use_parallel_residual", False),
            residual_scale=layer.residual_multiplier if family.has_multipliers else 1,
        )
        kind = config.layer_types[index] if family.windows == "by layer type" else None
        if kind not in (None, "full_attention", "sliding_attention"):
            raise Declined(f"{self.names[layer]} has the layer type {kind!r}")
        slides = family.windows == "all" or kind == "sliding_attention"
        table = self.rotary.layer_types.index(kind) if family.rotary_by_layer_type else 0
        mlp = self.own(layer.mlp)
        router, mlps = self.experts(mlp) if hasattr(mlp, "experts") else ((), (self.mlp(mlp),))
        norms = {key: self.norm(layer.get_submodule(name)) for key, name in family.norms.items()}
        return Block(
            qkv=qkv,
            out=out,
            scaling=attention.scaling,
            window=config.sliding_window if slides else None,
            rotary=table if getattr(attention, "use_rope", True) else None,
            mlps=mlps,
            router=router,
            **norms,
        )

    def mlp(self, module: nn.Module) -> Mlp:
        family = self.family
        self.activation(getattr(module, family.activation))
        return Mlp(self.projection(module, *family.up), self.projection(module, family.down))

    def activation(self, module: Any) -> None:
        kind = type(module)
        is_known = kind.__module__.startswith(("torch.nn.", "transformers.activations"))
        if not is_known or kind.__name__ not in _ACTIVATIONS:
            raise Declined(f"its activation is a {_class_name(module)}")
        check_untouched(module, self.names[module])
        self.share(module, activation=_ACTIVATIONS[kind.__name__])

    def experts(self, module: Any) -> tuple[tuple[Part, ...], tuple[Mlp, ...]]:
        router, experts = self.own(module.gate), module.experts
        name = self.names[experts]
        if not isinstance(experts, Experts) or not hf.has_plain_gate(experts):
            raise Declined(f"{name} is not quantized, or has a gate of its own")
        check_untouched(experts, name)
        self.activation(experts.act_fn)
        self.share(
            router,
            active_experts=router.top_k,
            normalizes_experts=bool(getattr(router, "norm_topk_prob", True)),
        )
        mlps = []
        for index in range(len(router.weight)):
            expert: Any = experts.get_submodule(str(index))
            up = ("gate_up_proj",) if "gate_up_proj" in expert else ("gate_proj", "up_proj")
            mlps.append(Mlp(self.projection(expert, *up), self.projection(expert, "down_proj")))
        return (Part(_values(router.weight, self.names[router])),), tuple(mlps)


_TRAINING_ONLY = ("p", "attention_dropout", "jitter_noise", "gradient_checkpointing")
"""Settings that change what a module computes in training mode."""
