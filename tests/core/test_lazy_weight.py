import copy

import pytest
import torch
from torch import nn

import qbackends
from helpers import distance, run_python
from qbackends import Linear


@pytest.fixture
def layer():
    return Linear.from_float(nn.Linear(64, 8), "int4-g32")


def test_shape_dtype_and_device_do_not_dequantize(layer, monkeypatch):
    monkeypatch.delattr(qbackends.QuantWeight, "dequantize")
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((8, 64), torch.float32, "cpu")
    assert weight.data.T[1:].shape == (63, 8)
    assert isinstance(layer, nn.Linear)
    assert isinstance(weight, nn.Parameter)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 0,
        lambda w: w.T.reshape(-1)[5:9].clone(),
        lambda w: w.to(torch.float16),
        lambda w: torch.cat(w.chunk(2)[::-1]),
        lambda w: w[torch.tensor([3, 1])],
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.numpy()),
        lambda w: torch.ones(2, 64) @ w.t(),
        lambda w: w.new_tensor([[1.0] * 8]) @ w,
        lambda w: w.new([2.0]) * w.new_ones(3) + w.new(3).zero_(),
        lambda w: torch.ones(3, dtype=torch.half).type_as(w) + torch.ones(3).to(w),
        lambda w: torch.ones(3).type(w.type()),
        lambda w: w[[0, 3], [True] + [False] * 62 + [True]],
        lambda w: torch.where(w > 0, w, 0.5),
        lambda w: torch.tensor([w[0, 0], w[1, 1]]),
        lambda w: torch.as_tensor(w, dtype=torch.float64),
        lambda w: torch.linalg.svd(w).S,
        copy.deepcopy,
    ],
)
def test_reading_gives_the_dequantized_weight(layer, read, mode):
    with mode():
        assert torch.equal(read(layer.weight), read(layer.dequantize()))


def add_through_data(module):
    module.weight.data += 1


def assign_data(module):
    module.weight.data = torch.full((8, 64), 2.0)


def assign(module):
    module.weight = nn.Parameter(torch.full((8, 64), 2.0))


def set_a_row(module):
    module.weight[2] = 1


def swap_and_restore(module):
    old = module.weight.data
    assign_data(module)
    module.weight.data = old * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        add_through_data,
        assign_data,
        assign,
        set_a_row,
        swap_and_restore,
        lambda m: m.weight.copy_(torch.ones(8, 64)),
        lambda m: m.weight.detach().T[:32].mul_(4),
        lambda m: m.weight.view(-1).split(64)[1].fill_(1),
        lambda m: torch.neg(m.weight, out=m.weight),
        lambda m: nn.init.constant_(m.weight, 3),
        lambda m: m.load_state_dict({"weight": torch.ones(8, 64), "bias": torch.ones(8)}),
    ],
)
def test_a_write_does_what_it_does_to_a_float_layer(layer, write, mode):
    twin = nn.Linear(64, 8)
    twin.weight.data = layer.dequantize()
    before = layer.dequantize()
    with mode():
        write(twin)
        write(layer)
    assert distance(layer.dequantize() - before, twin.weight - before) < 0.2
    assert str(layer.scheme) == "int4-g32"


def test_a_change_too_small_for_the_scheme_widens_it(layer):
    before, change = layer.dequantize(), torch.randn(8, 64) * 0.002
    with pytest.warns(qbackends.QuantWarning, match="too small for int4-g32.*now use int8"):
        layer.weight.data += change
    assert distance(layer.dequantize() - before, change) < 0.2
    with pytest.warns(qbackends.QuantWarning, match="much of it is lost"):
        layer.weight.data += change / 1000


def test_assigning_its_own_weight_does_nothing(layer):
    kernel = layer.kernel
    layer.weight = layer.weight
    layer.weight.data = layer.weight.data
    layer.weight.mul_(1)
    assert layer.kernel is kernel


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda m: setattr(m, "weight", torch.ones(9, 64)), r"cannot become \[9, 64\]"),
        (lambda m: m.weight.fill_(torch.nan), "NaN"),
        (lambda m: m.weight.t_(), "change shape"),
        (lambda m: m.weight.requires_grad_(), "cannot be trained"),
        (lambda m: m.weight.numpy().fill(0), "read-only"),
    ],
)
def test_a_write_that_cannot_be_kept_raises(layer, write, message):
    before = layer.dequantize()
    with pytest.raises(ValueError, match=message):
        write(layer)
    assert torch.equal(layer.dequantize(), before)


def test_a_second_rounding_is_never_silent_and_spares_other_rows(layer):
    before = layer.dequantize()
    with pytest.warns(qbackends.QuantWarning, match=r"rounded to int4-g32.*about \d+% of their"):
        layer.weight[2] = torch.randn(64)
    others = torch.arange(8) != 2
    assert torch.equal(layer.dequantize()[others], before[others])


_ROUTES_TO_MEMORY = """
import ctypes, io, pickle
import numpy, safetensors.torch, torch, qbackends
from torch import nn
from torch.utils import dlpack

def into_data(w):
    other = nn.Linear(64, 8)
    other.weight.data = w
    return other.weight

def through_pointer(pointer):
    return torch.frombuffer(bytearray(ctypes.string_at(pointer, 8 * 64 * 4)), dtype=torch.float32)

def swapped(w):
    torch.utils.swap_tensors(other := torch.zeros(8, 64), w)
    return other

routes = [
    into_data,
    swapped,
    lambda w: torch.empty(0).set_(w),
    lambda w: torch.empty(0).set_(w.untyped_storage()),
    lambda w: torch.empty(0).set_(w.storage()),
    lambda w: through_pointer(w.data_ptr()),
    lambda w: through_pointer(w.untyped_storage().data_ptr()),
    lambda w: through_pointer(torch.Tensor.data_ptr(w)),
    lambda w: through_pointer(w.const_data_ptr()),
    lambda w: torch.tensor(list(w.untyped_storage()), dtype=torch.uint8).view(torch.float32),
    lambda w: torch.from_dlpack(w),
    lambda w: torch.from_dlpack(dlpack.to_dlpack(w)),
    lambda w: torch.tensor(numpy.from_dlpack(w)),
    lambda w: torch.tensor(numpy.asarray(w)),
    lambda w: w.as_subclass(torch.Tensor),
    lambda w: torch.Tensor._make_subclass(torch.Tensor, w),
    lambda w: torch.Tensor(w),
    lambda w: torch.asarray(w),
    lambda w: nn.Parameter(w),
    lambda w: nn.Parameter(w, requires_grad=False),
    lambda w: w.share_memory_(),
    lambda w: w.apply_(lambda value: value),
    lambda w: pickle.loads(pickle.dumps(w)),
    lambda w: safetensors.torch.load(safetensors.torch.save({"w": w}))["w"],
]
read = 0
for number, route in enumerate(routes):
    for view in (lambda w: w, lambda w: w.data, lambda w: w.detach().view(8, 64)):
        layer = qbackends.Linear.from_float(nn.Linear(64, 8), "int4-g32", backend="reference")
        print(number, flush=True)
        try:
            values = (route(view(layer.weight)) + 0).flatten()
        except Exception:
            continue
        assert torch.equal(values, layer.dequantize().flatten())
        read += 1
assert read >= 12, read
"""


def test_every_route_to_its_memory_gives_values_or_raises():
    result = run_python("-c", _ROUTES_TO_MEMORY)
    assert result.returncode == 0, f"route {result.stdout.split()[-1]}: {result.stderr[-2000:]}"


def test_the_remedy_for_taking_its_memory_works(layer):
    with pytest.raises(qbackends.WeightError, match=r"weight\.clone\(\)"):
        layer.weight.data_ptr()
    other = nn.Linear(64, 8)
    other.weight.data = layer.weight.clone()
    assert torch.equal(other.weight, layer.dequantize())


@pytest.mark.parametrize("change", [lambda w: w.requires_grad_(), lambda w: None])
def test_the_remedy_for_training_or_reshaping_it_works(layer, change):
    with pytest.raises(qbackends.WeightError, match=r"qbackends\.dequantize on the layer"):
        change(layer.weight) or setattr(layer, "weight", nn.Parameter(torch.ones(9, 64)))
    qbackends.dequantize(layer)
    assert layer.weight.requires_grad_().requires_grad
    layer.weight = nn.Parameter(torch.ones(9, 64))
    assert layer.weight.shape == (9, 64)
