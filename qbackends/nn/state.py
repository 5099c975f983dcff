"""A quantized weight as ``state_dict`` entries. These keys are a released format.

``weight`` is a 1-D int32 header: version, inputs, bits, group size (0 for a row), symmetric,
code book, act-order. Version 2 adds offsets and multipliers, and is written only for a scheme with
features. The header stands where a float model expects a matrix, so that loading these entries
into an unquantized model raises. The other entries are QuantWeight's tensors.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..codebooks import CODEBOOKS, MULTIPLIERS
from ..errors import Error, WeightError
from ..integrations import diffusers, peft, pytorch
from ..scheme import Scheme
from ..weight import TENSORS, QuantWeight
from . import requantize
from .float_layers import is_transposed

VERSION = 1
"""The version for a scheme with no features."""
VERSIONS = (1, 2)
KEYS = ("weight", *TENSORS)
_CODEBOOKS = (None, *CODEBOOKS)
_MULTIPLIERS = (None, *MULTIPLIERS)

ENTRY = "This is an entry of state_dict(), not a tensor of the module. See Linear.unpack()."
"""A module's attribute for each of its keys, since torch's distributed checkpoints look them up."""


def version_for(schemes: Iterable[Scheme]) -> int:
    """The oldest version that holds these schemes."""
    return 2 if any(scheme.features for scheme in schemes) else VERSION


def header(scheme: Scheme, in_features: int, act_order: bool) -> Tensor:
    """The ``weight`` entry."""
    grid = (scheme.bits, scheme.group_size or 0, int(scheme.symmetric))
    version = version_for([scheme])
    fields = [version, in_features, *grid, _CODEBOOKS.index(scheme.codebook), int(act_order)]
    if version == 2:
        fields += int(scheme.offsets), _MULTIPLIERS.index(scheme.multipliers)
    return torch.tensor(fields, dtype=torch.int32, device="cpu")


def read_header(fields: Tensor) -> tuple[Scheme, int]:
    """The scheme and the number of inputs."""
    if fields.ndim != 1 or fields.dtype != torch.int32 or not len(fields):
        raise WeightError(f"'weight' is {fields.dtype} {list(fields.shape)}, not an int32 header.")
    version, *rest = fields[:10].tolist()
    if version not in VERSIONS:
        raise WeightError(
            f"'weight' has format version {version}, and this qbackends reads up to version "
            f"{VERSIONS[-1]}. Upgrade qbackends."
        )
    rest += [0, 0] * (version == 1)
    if len(rest) != 8 or not (0 <= rest[4] < len(_CODEBOOKS) and 0 <= rest[7] < len(_MULTIPLIERS)):
        raise WeightError(f"'weight' is a damaged header: {fields[:10].tolist()}.")
    in_features, bits, size, symmetric, codebook, _, offsets, multipliers = rest
    grid = (bits, size or None, bool(symmetric), _CODEBOOKS[codebook])
    return Scheme(*grid, offsets=bool(offsets), multipliers=_MULTIPLIERS[multipliers]), in_features


def entries(weight: QuantWeight) -> dict[str, Tensor]:
    """The entries that hold ``weight``, without a prefix."""
    tensors = {name: tensor.contiguous() for name, tensor in weight.tensors().items()}
    return {"weight": header(weight.scheme, weight.in_features, weight.perm is not None), **tensors}


def read(state: Mapping[str, Tensor], prefix: str = "") -> QuantWeight:
    """The weight under ``prefix``, checked. It shares memory with ``state``."""
    try:
        for name in ("weight", "packed", "scales"):
            if prefix + name not in state:
                raise WeightError(f"'{name}' is missing.")
        tensors = {name: state[prefix + name] for name in TENSORS if prefix + name in state}
        scheme, in_features = read_header(state[prefix + "weight"])
        weight = QuantWeight(scheme, in_features, **tensors)
        if bool(state[prefix + "weight"][6]) != (weight.perm is not None):
            raise WeightError(f"'perm' is {'missing' if weight.perm is None else 'surplus'}.")
        weight.check_values()
    except Error as error:
        raise WeightError(f"Cannot load the quantized weight '{prefix}weight': {error}") from None
    return weight


class SavesWeight(nn.Module):
    """The state dict methods of a ``Linear``, and of an embedding that is tied to one."""

    packed = scales = zeros = offsets = multipliers = offset_multipliers = ENTRY

    def _weight_owner(self) -> Any:
        """The ``Linear`` that holds the weight."""
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        diffusers.refuse_save_pretrained()
        layer = self._weight_owner()
        _write(layer, destination, prefix, is_head=layer is self)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        layer, weight = self._weight_owner(), state.get(prefix + "weight")
        if layer is self and any(prefix + name in state for name in KEYS):
            _load(layer, state, prefix, metadata)
        elif weight is None:
            missing.append(prefix + "weight")
        elif weight.is_floating_point() or prefix + "packed" in state:  # else the head has it
            _load(layer, state, prefix, metadata)
        others = {k: v for k, v in state.items() if k.removeprefix(prefix) not in KEYS}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, *rest)


def _write(layer: Any, destination: Any, prefix: str, is_head: bool) -> None:
    """Add ``layer``'s entries to a state dict, for itself or for an embedding that is tied to it.

    A tied table is stored once: under the head, or under the first embedding if the head is not
    in this state dict. The other modules get the header alone. The notes that make this possible
    go in the state dict's own metadata, so that nothing is kept between calls.
    """
    if (layer._tied or layer._is_head) and peft.may_save(prefix):
        destination[prefix + "weight"] = layer._parameter().detach()
        return
    notes = pytorch.state_dict_metadata(destination) if layer._tied else {}
    earlier = next((key for key, note in notes.items() if note.get("table") == id(layer)), None)
    destination[prefix + "weight"] = header(layer.scheme, layer.in_features, layer.perm is not None)
    if earlier is None or (is_head and notes[earlier]["is_head"]):
        destination.update({prefix + k: v for k, v in entries(layer.unpack()).items()})
    elif is_head:
        del notes[earlier]["table"]
        for name in TENSORS:
            if f"{earlier}.{name}" in destination:
                destination[prefix + name] = destination.pop(f"{earlier}.{name}")
    else:
        return
    notes.setdefault(prefix[:-1], {}).update(table=id(layer), is_head=is_head)


def _load(layer: Any, state: Mapping[str, Tensor], prefix: str, metadata: dict[str, Any]) -> None:
    """Load ``layer``'s weight, rounding it if it is float."""
    spec, present = layer.spec, [name for name in KEYS if prefix + name in state]
    if present == ["weight"] and (values := state[prefix + "weight"]).is_floating_point():
        values = values.T if is_transposed(layer) and values.ndim == 2 else values
        weight = requantize.rounded(layer, requantize.checked(layer, values))
    else:
        weight = read(state, prefix)
        if (weight.out_features, weight.in_features) != (layer.out_features, layer.in_features):
            raise WeightError(
                f"Cannot load '{prefix}weight': it is {weight!r}, but the layer is "
                f"{layer.out_features}x{layer.in_features}. Load it into the model that saved it."
            )
        if not pytorch.is_assigning(metadata):
            copies = {k: v.to(spec.device, copy=True) for k, v in weight.tensors().items()}
            weight = QuantWeight(weight.scheme, weight.in_features, **copies)
    layer._place(weight, spec.dtype)
