"""What other tools can rebuild from a shared format's settings.

Their readers decide from the settings which layers are quantized, and leave any layer that they
guess wrong with random weights. So a model that they would get wrong is refused.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from ..errors import CheckpointError
from ..formats import Format, groups
from ..model.plan import find_heads, make_plan, matches, module_names
from ..nn import float_layers
from ..nn.embedding import Embedding
from ..nn.experts import Experts, arrangement
from ..nn.joined import Joined
from ..nn.linear import Linear
from ..nn.scaled import Scaled
from ..scheme import Scheme
from .containers.writing import is_pretrained

BLOCKS_ONLY = ("gptq", "awq")
"""Their readers quantize one stack of repeated blocks, in one scheme."""

_FLOAT_HEAD = "Call qbackends.apply(model, head=None), which makes it float and changes no value"
_BLOCK = re.compile(r"(?:(.*?)\.)??(\d+)(?:\.(.+))?")


class Unfit(CheckpointError):
    """A format cannot hold a model. The message is a bare cause and remedy."""


def split_block(name: str) -> tuple[str | None, str, str]:
    """A name's stack, block and rest: ("model.layers", "3", "mlp.up_proj"). None outside them."""
    match = _BLOCK.fullmatch(name)
    return (match[1] or "", match[2], match[3] or "") if match else (None, "", name)


def outside_blocks(names: Collection[str]) -> list[str]:
    """What ``skip`` must hold to leave only the stack that has the most of these layers."""
    stacks = Counter(split_block(name)[0] for name in names)
    stacks.pop(None, None)
    main = max(stacks, key=stacks.__getitem__, default=None)
    others = (split_block(name)[0] or name for name in names if split_block(name)[0] != main)
    return list(dict.fromkeys(others)) if stacks else list(names)


def declared_ties(model: Any) -> dict[str, str]:
    """The tensors that the model's class ties when it is loaded, and what it ties them to."""
    if hasattr(model, "get_expanded_tied_weights_keys"):
        try:
            return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
        except ValueError:  # its patterns look for parameters, and a quantized weight is not one
            return dict(model.all_tied_weights_keys)
    if is_pretrained(model) and model.config.tie_word_embeddings:  # transformers 4
        names = {module: name for name, module in model.named_modules()}
        head, table = model.get_output_embeddings(), model.get_input_embeddings()
        if head in names and table in names:
            return {f"{names[head]}.weight": f"{names[table]}.weight"}
    return {}


def check(model: nn.Module, layers: Mapping[str, Linear], layout: str) -> Scheme | None:
    """Raise Unfit, or give the one scheme that every layer is written in, if ``layout`` has one."""
    if not layers:
        raise Unfit("no layer is quantized. Call qbackends.apply(model) first")
    heads, ties = find_heads(module_names(model)), declared_ties(model)
    for name, layer in layers.items():
        is_tied = layer._tied or f"{name}.weight" in (*ties, *ties.values())
        if (is_tied or layer in heads) and (is_tied or layout in BLOCKS_ONLY):
            what = "a head that is tied to the embedding" if is_tied else "the head"
            raise Unfit(f"its readers keep {what} in float, and '{name}' is not. {_FLOAT_HEAD}")
    for name, module in model.named_modules():
        if isinstance(module, Embedding) and module.head in heads - set(layers.values()):
            continue  # the caller asks what would hold once the head is float
        if cause := _obstacle(model, name, module, layout):
            raise Unfit(cause)
    if layout in BLOCKS_ONLY and is_pretrained(model):
        _check_blocks(model, layers, layout)
    schemes = {layer.scheme: name for name, layer in reversed(list(layers.items()))}
    if layout == "bitsandbytes":
        _need_one({scheme.codebook or "int8": name for scheme, name in schemes.items()}, layers)
    if layout == "compressed-tensors":
        _check_experts(model)
    if layout not in BLOCKS_ONLY or any(scheme.codebook for scheme in schemes):
        return None
    _need_one({f"{scheme.bits} bits": name for scheme, name in schemes.items()}, layers)
    widths = [layer.in_features for layer in layers.values() if layer.scheme.group_size is None]
    return groups.common_scheme(schemes, widths)


def holds(model: nn.Module, layers: Mapping[str, Linear], layout: Format) -> bool:
    """Whether ``layout`` could hold ``layers``, judged from one layer of each kind."""
    assert layout.encode is not None
    kinds = {(layer.spec, layer.perm is None): layer for layer in layers.values()}
    try:
        scheme = check(model, layers, layout.name)
        for layer in kinds.values():
            # Formats mind how the rows divide by 32 at most, so a few of them will do.
            weight = layer.unpack().select(slice(32 + layer.out_features % 32)).to("cpu")
            layout.encode(groups.restate(weight, scheme or weight.scheme))
    except CheckpointError:
        return False
    return True


def is_shareable(model: nn.Module, layers: Mapping[str, Linear]) -> bool:
    """Whether some shared format would hold these layers, once they are in one integer scheme."""
    lasting = [(n, m) for n, m in model.named_modules() if isinstance(m, Experts | Scaled)]
    is_whole = all(
        layer.in_features % 32 == layer.out_features % 8 == 0 for layer in layers.values()
    )
    return is_whole and not any(_obstacle(model, name, module, "gptq") for name, module in lasting)


def _check_experts(model: nn.Module) -> None:
    stacks = [module for module in model.modules() if isinstance(module, Experts)]
    schemes = {m.scheme for stack in stacks for m in stack.modules() if isinstance(m, Linear)}
    if len(schemes) > 1 or not all(scheme.symmetric for scheme in schemes):
        raise Unfit(
            "transformers reads its experts in one symmetric scheme, and these are in "
            f"{', '.join(sorted(map(str, schemes)))}. Quantize with one such as 'int4-g32-sym'"
        )


def _need_one(kinds: Mapping[str, str], layers: Mapping[str, Linear]) -> None:
    if len(kinds) > 1:
        found = " and ".join(f"'{name}' is {layers[name].scheme}" for name in kinds.values())
        raise Unfit(
            f"it holds one width for all layers, but {found}. Use one scheme for all of them"
        )


def _obstacle(model: Any, name: str, module: nn.Module, layout: str) -> str | None:
    if isinstance(module, Embedding):
        return f"its readers keep '{name}' in float. Call qbackends.dequantize on that embedding"
    if isinstance(module, Joined):
        return f"'{name}' is made of parts in different schemes or orders"
    if isinstance(module, Scaled) and layout != "awq" and bool((module.scales != 1).any()):
        return f"'{name}' has AWQ's activation scales. Use the format 'awq'"
    if isinstance(module, Experts):
        whole = all(isinstance(m, Linear) for m in module.modules() if float_layers.is_linear(m))
        if layout == "bitsandbytes" or arrangement(module).has_bias or not whole:
            return f"its readers cannot rebuild the experts '{name}'. Use skip=['experts']"
    if isinstance(module, Linear):
        if hasattr(module, "nf") and layout in ("awq", "compressed-tensors"):
            return f"its readers pass over a Conv1D such as '{name}'. Use the format 'gptq'"
        kept = getattr(model, "_keep_in_fp32_modules", None) or ()
        if layout in ("awq", "bitsandbytes") and (part := _first_match(kept, name)):
            return f"its readers keep '{name}' in float. Use skip=['{part}']"
    return None


def _first_match(patterns: Iterable[str], name: str) -> str | None:
    return next((pattern for pattern in patterns if matches(pattern, name)), None)


def _check_blocks(model: nn.Module, layers: Collection[str], layout: str) -> None:
    if outside := outside_blocks(layers):
        raise Unfit(
            "its readers quantize one stack of repeated blocks and nothing else. "
            f"Use skip={outside}, or the format 'compressed-tensors'"
        )
    stack = split_block(next(iter(layers)))[0]
    for target in make_plan(model, head=None).targets:
        if split_block(target.name)[0] == stack:
            raise Unfit(
                f"its readers take every layer of a block for quantized, and '{target.name}' is "
                "float. Quantize it too, or use the format 'compressed-tensors'"
            )


def check_classes(skeleton: nn.Module, names: Iterable[str], layout: str) -> None:
    """bitsandbytes' reader passes over subclasses of ``nn.Linear``, such as Falcon's."""
    for name in names if layout == "bitsandbytes" else ():
        module = skeleton.get_submodule(name)
        if type(module) is not nn.Linear and not float_layers.is_conv1d(module):
            raise Unfit(f"its readers pass over a {type(module).__name__} such as '{name}'")
