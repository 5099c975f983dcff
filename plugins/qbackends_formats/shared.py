"""Rules that several formats have, about what the tools that read them can open."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from qbackends import Scheme
from qbackends.formats import Contents, LayerInfo, Shapes, WritableFormat, ending_in, split_block


class BlockFormat(WritableFormat):
    """A format whose readers quantize one stack of repeated blocks, in one scheme."""

    quantizes_head = False

    def default_scheme(self, calibrated: bool) -> str:
        return "int4"

    def must_skip(self, names: Collection[str]) -> list[str]:
        """What ``skip`` must name to leave only the stack that has the most of these layers."""
        stacks = Counter(split_block(name)[0] for name in names)
        stacks.pop(None, None)
        main = max(stacks, key=stacks.__getitem__, default=None)
        others = (split_block(name)[0] or name for name in names if split_block(name)[0] != main)
        return list(dict.fromkeys(others)) if stacks else list(names)

    def common_scheme(self, contents: Contents) -> Scheme:
        """The largest groups that divide every layer's, with zero points if any layer has them."""
        schemes = contents.schemes
        sizes = [layer.scheme.group_size or layer.in_features for layer in contents.layers]
        size = math.gcd(*sizes) if any(scheme.group_size for scheme in schemes) else None
        return Scheme(contents.layers[0].scheme.bits, size, all(s.symmetric for s in schemes))

    def model_refusal(self, contents: Contents) -> str | None:
        names = [layer.name for layer in contents.layers]
        if contents.is_pretrained and (outside := self.must_skip(names)):
            return (
                "its readers quantize one stack of repeated blocks and nothing else. "
                f"Use skip={outside}"
            )
        for name in contents.skipped:
            if split_block(name)[0] == split_block(names[0])[0]:
                return (
                    f"its readers take every layer of a block for quantized, and '{name}' is "
                    "float. Quantize it too"
                )
        for layer in contents.layers:  # restating would hide a code book from layer_refusal
            if cause := no_codebook(layer):
                return f"for '{layer.name}', {cause}"
        return one_width(contents, lambda scheme: scheme.bits)


def packed_axis(stored: Shapes) -> str | None:
    """Whether the first ``qweight`` packs several "inputs" or eight "outputs" into each word."""
    for prefix in ending_in(stored, "qweight"):
        columns = tuple(8 * size for size in stored[f"{prefix}qweight"].shape[1:])
        scales = stored.get(f"{prefix}scales")
        return "outputs" if scales is not None and scales.shape[1:] == columns else "inputs"
    return None


# Rules that several formats have. Each returns a cause and its remedy, or None.


def one_width(contents: Contents, width: Callable[[Scheme], object]) -> str | None:
    """Refuse layers whose schemes differ in ``width``."""
    examples: dict[object, LayerInfo] = {}
    for layer in contents.layers:
        examples.setdefault(width(layer.scheme), layer)
    if len(examples) == 1:
        return None
    found = " and ".join(f"'{layer.name}' is {layer.scheme}" for layer in examples.values())
    return f"it holds one width for all layers, but {found}. Use one scheme for all of them"


def no_experts(names: Iterable[str]) -> str | None:
    for name in names:
        return f"its readers cannot rebuild the experts '{name}'. Use skip=['experts']"
    return None


def no_float_experts(contents: Contents) -> str | None:
    for name in contents.float_experts:
        return f"it would take the float experts '{name}' for quantized ones"
    return None


def no_codebook(layer: LayerInfo) -> str | None:
    if layer.scheme.codebook:
        return f"it holds integer grids, not {layer.scheme}. Quantize with a scheme such as 'int4'"
    return None


def no_act_order(layer: LayerInfo) -> str | None:
    return "its readers do not run act-order" if layer.act_order else None


def no_conv1d(layer: LayerInfo) -> str | None:
    return "its readers pass over a Conv1D" if layer.is_conv1d else None


def no_fp32_layer(layer: LayerInfo) -> str | None:
    if layer.kept_in_fp32:
        return f"its readers keep that layer in float. Use skip=['{layer.kept_in_fp32}']"
    return None


def no_partial_group(layer: LayerInfo) -> str | None:
    if layer.in_features % (layer.scheme.group_size or 1):
        return (
            f"it needs whole groups, and {layer.scheme} does not divide {layer.in_features} "
            "inputs. Quantize with a group size that does"
        )
    return None
