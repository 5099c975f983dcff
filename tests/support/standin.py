"""A stand-in accelerator: the devices ``standin:0`` and ``standin:1``, computed by the CPU.

Its tensors are plain tensors of torch's PrivateUse1 backend. It has CUDA's rules on mixing
devices and on dividing by a number, and it counts launches and waits. It runs no GPU kernel, and
says nothing of speed. ``install`` changes the process for good.
"""

import ctypes
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

NAME = "standin"
CPU = torch.device("cpu")
FIRST, SECOND = f"{NAME}:0", f"{NAME}:1"
_MEMORY = 1 << 30  # the bytes that each device reports

# These touch no values, so the CPU's own kernels suit any device.
_METADATA = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_", "is_set_to"),
}
_ALLOCATING = {"empty", "empty_strided"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The host needs a value from these, if only to size the result or to raise.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_libraries, _tallies = [], []


@dataclass(eq=False)
class Tally:
    """By operator: the kernels that a card would run, and the times the host would wait for it."""

    launches: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)


@contextmanager
def counting():
    """Count what all threads do on the stand-in."""
    _tallies.append(tally := Tally())
    try:
        yield tally
    finally:
        _tallies.remove(tally)


def _count(kind, name):
    for tally in _tallies:
        getattr(tally, kind)[name] += 1


def _relabel(tensor, device):
    """The same memory as a tensor of ``device``. A DLTensor's device follows its data pointer."""
    capsule = to_dlpack(tensor)
    address = _pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    kind_and_index = (1, 0) if device == CPU else (12, device.index or 0)  # kDLCPU, kDLExtDev
    (ctypes.c_int32 * 2).from_address(address)[:] = kind_and_index
    return from_dlpack(capsule)


def _on_host(value):
    if isinstance(value, torch.device):
        return CPU
    return _relabel(value, CPU) if isinstance(value, Tensor) and not value.is_cpu else value


def _each(function, value):
    """``function`` of each item in an operator's arguments or results. torch's pytree is slow."""
    if isinstance(value, dict):
        return {key: _each(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_each(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _on_cpu_kernel(op, *args, **kwargs):
    return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def _become(tensor, values):
    """Give ``tensor`` the memory and the shape of the CPU tensor ``values``."""
    storage = _relabel(values, tensor.device).untyped_storage()
    set_ = torch.ops.aten.set_.source_Storage_storage_offset
    _on_cpu_kernel(set_, tensor, storage, 0, values.shape, values.stride())


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        _become(tensor, _on_host(tensor).clone().resize_(size, memory_format=memory_format))
    return tensor


def _copy(target, source, non_blocking=False):
    if target.numel():
        _count("syncs" if target.is_cpu or source.is_cpu else "launches", "copy_")
    _on_host(target).copy_(_on_host(source))
    return target


def _device_of(name, args, kwargs):
    """The one device that an operator runs on. Like CUDA, it takes 0-dim inputs from the CPU."""
    if name in _INDEXING:
        for index in args[1]:
            if index is not None and index.is_cpu:
                _count("syncs", "copy_")
            elif index is not None and index.dtype == torch.bool:
                _count("syncs", "nonzero")
        args = (args[0], [i for i in args[1] if i is not None and not i.is_cpu], *args[2:])
    written = args[0] if name.endswith("_") else kwargs.get("out")
    items = []
    _each(items.append, (args, kwargs))
    tensors = [item for item in items if isinstance(item, Tensor)]
    devices = {t.device for t in tensors if t.ndim or not t.is_cpu or t is written}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")
    return kwargs.get("device") or devices.pop()


def _reciprocal(name, args, kwargs):
    """CUDA's division of floats by a number: a product with its reciprocal. None for any other."""
    if name not in ("div", "div_") or kwargs.get("rounding_mode") is not None:
        return None
    values, divisor = args
    is_number = not isinstance(divisor, Tensor) or divisor.is_cpu
    if not (is_number and isinstance(values, Tensor) and values.is_floating_point()):
        return None
    wide = torch.promote_types(values.dtype, torch.float32)
    factor = (1 / torch.as_tensor(divisor, dtype=wide)).item()
    return torch.mul if name == "div" else Tensor.mul_, (values, factor)


def _run(op, name, *args, **kwargs):
    device = _device_of(name, args, kwargs)
    if name in _WAITING:
        _count("syncs", name)
    if name not in _ALLOCATING and name != "_local_scalar_dense":
        _count("launches", name)
    if product := _reciprocal(name, args, kwargs):
        op, args = product
        kwargs.pop("rounding_mode", None)
    elif any(
        isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
        for value, argument in zip(args, op._schema.arguments, strict=False)
    ):
        op = op.overloadpacket  # torch has unwrapped a number, which needs another overload
    originals = {}

    def lower(value):
        lowered = _on_host(value)
        if isinstance(value, Tensor) and not value.is_cpu:
            if not value.numel():  # an out= argument may have to grow
                lowered = torch.empty(value.shape, dtype=value.dtype, device=CPU)
            originals[id(lowered)] = value
        return lowered

    def lift(value):
        if not isinstance(value, Tensor):
            return value
        if (original := originals.get(id(value))) is None:
            return _relabel(value, device)
        if original.shape != value.shape:
            _become(original, value)
        return original

    args, kwargs = _each(lower, (args, kwargs))
    return _each(lift, op(*args, **kwargs))


def _are_dense(*tensors):
    return all(type(t) in (Tensor, torch.nn.Parameter) and not t.is_meta for t in tensors)


def _clone_storage(storage):
    """A backend in Python has no allocator, which ``copy.deepcopy`` would ask for memory."""
    if storage.device.type != NAME:
        return torch.storage._StorageBase.clone(storage)
    stream = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return stream.clone().untyped_storage()


def install():
    """Register the backend, with a kernel for each operator that has one of its own on the CPU."""
    from torch.utils import backend_registration

    class Module(backend_registration._DummyBackendModule):
        def device_count(self):
            return 2

        def get_amp_supported_dtype(self):
            return [torch.float16, torch.bfloat16]

    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    torch.UntypedStorage.clone = _clone_storage
    torch.accelerator.get_memory_info = lambda device=None: (_MEMORY, _MEMORY)
    torch.accelerator.empty_cache = lambda: None
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    library.impl("copy_", _copy, "PrivateUse1")
    # As with CUDA, `module.to` then moves each parameter in place, which keeps weights tied.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _are_dense, key)
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if namespace != "aten":
            continue
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        if name in _METADATA:
            kernel = partial(_on_cpu_kernel, op)
        else:
            kernel = _resize if name == "resize_" else partial(_run, op, name)
        library.impl(full, kernel, "PrivateUse1")
