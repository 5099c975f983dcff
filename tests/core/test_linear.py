import copy
import io
import pickle

import pytest
import torch
from torch import nn

import qbackends
from helpers import BACKENDS, Minimal, distance
from qbackends import Linear, QuantWeight, Scheme, samples, tolerance

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def make(backend, inputs=96, outputs=20, scheme="int4-g32", bias=False, dtype=torch.float32):
    return Linear.from_float(nn.Linear(inputs, outputs, bias, dtype=dtype), scheme, backend=backend)


def assert_right(layer, x, y=None):
    y = layer(x) if y is None else y
    assert y.shape == (*x.shape[:-1], layer.out_features)
    assert y.dtype == x.dtype
    rows = x.reshape(-1, layer.in_features)
    expected = tolerance.expected(rows, layer.unpack(), layer.kernel.activation_bits)
    assert tolerance.mismatch(y.reshape(-1, layer.out_features), *expected) is None


@pytest.mark.parametrize(
    ("inputs", "outputs", "scheme"),
    [
        (128, 1, "int4"),
        (128, 48, "int8"),
        (192, 100, "int4-g128"),
        (4304, 7, "int4-g32"),
        (33, 17, "int3-g16"),
        (1, 1, "int2-g32"),
    ],
)
def test_odd_sizes(backend, inputs, outputs, scheme):
    layer = make(backend, inputs, outputs, scheme)
    assert layer.backend == backend
    assert_right(layer, torch.randn(5, inputs))


@pytest.mark.parametrize("shape", [(96,), (2, 2, 3, 96), (0, 96), (2, 0, 96)])
def test_any_rank_and_empty_input(backend, shape):
    assert_right(make(backend), torch.randn(shape))


def test_strides_change_nothing(backend):
    layer = make(backend)
    for x in (torch.randn(4, 192)[:, ::2], torch.randn(96, 4).T, torch.randn(96).expand(4, 96)):
        assert torch.equal(layer(x), layer(x.contiguous()))
    for weight in (
        torch.randn(96, 20).T,
        torch.randn(20, 192)[:, ::2],
        torch.randn(96).expand(20, 96),
    ):
        strided, dense = nn.Linear(96, 20), nn.Linear(96, 20)
        strided.weight.data, dense.weight.data = weight, weight.contiguous()
        results = [
            Linear.from_float(m, "int4", backend=backend).dequantize() for m in (strided, dense)
        ]
        assert torch.equal(*results)


def test_large_values_and_long_sums(backend):
    x = torch.randn(3, 96, dtype=torch.bfloat16)
    x[1, 5] = 1e5
    assert_right(make(backend, dtype=torch.bfloat16), x)
    source = nn.Linear(16384, 4, bias=False, dtype=torch.float16)
    nn.init.constant_(source.weight, 0.5)
    y = Linear.from_float(source, backend=backend)(torch.ones(2, 16384, dtype=torch.float16))
    assert (y == 8192).all()


@pytest.mark.parametrize("scale_dtype", DTYPES)
@pytest.mark.parametrize("layer_dtype", DTYPES)
def test_each_input_dtype_with_each_scale_dtype(backend, scale_dtype, layer_dtype):
    codes, scales = torch.randint(0, 16, (20, 96)), torch.rand(20, 3).to(scale_dtype)
    weight = QuantWeight.from_codes(Scheme(4, 32), codes, scales)
    layer = Linear(weight, backend=backend, dtype=layer_dtype)
    for dtype in [*DTYPES, torch.float64]:
        assert_right(layer, torch.randn(3, 96, dtype=dtype))


def test_a_backend_bound_to_one_dtype_only_sees_that_one(backend):
    class Bound(Minimal):
        def matmul(self, x):
            assert x.dtype == self.spec.dtype
            return super().matmul(x)

    for own in DTYPES:
        layer = make([Bound, backend], dtype=own)
        for dtype in DTYPES:
            assert_right(layer, torch.randn(3, 96, dtype=dtype))
        assert layer.backend == "minimal"


def test_autocast_gives_the_dtype_of_a_float_layer(backend):
    layer, x = make(backend, bias=True), torch.randn(3, 96)
    with torch.autocast("cpu"):
        y = layer(x)
        assert y.dtype == nn.Linear(96, 20)(x).dtype == torch.bfloat16
    assert torch.equal(y, layer(x.bfloat16()))


def test_bias_is_added_and_the_float_layer_is_untouched(backend):
    source, x = nn.Linear(96, 20), torch.randn(3, 96)
    before = copy.deepcopy(source.state_dict())
    layer = Linear.from_float(source, backend=backend)
    assert distance(layer(x), source(x)) < 0.02
    assert torch.equal(layer(torch.zeros(96)), source.bias)
    layer.half()
    torch.testing.assert_close(source.state_dict(), before, rtol=0, atol=0)


def test_act_order(backend):
    scales = torch.tensor([1.0, 10, 100, 1000]).expand(6, 4)
    codes, perm = torch.randint(0, 16, (6, 128)), torch.randperm(128)
    weight = QuantWeight.from_codes(Scheme(4, 32), codes, scales, perm=perm)
    layer = Linear(weight, backend=backend)
    x = torch.eye(128, requires_grad=True)
    torch.testing.assert_close(layer(x).T, weight.dequantize(), rtol=1e-5, atol=1e-2)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0], weight.dequantize().sum(0))
    assert torch.equal(pickle.loads(pickle.dumps(layer)).half().dequantize(), weight.dequantize())
    entries = layer.state_dict()
    del entries["perm"]
    with pytest.raises(qbackends.WeightError, match="'perm' is missing"):
        layer.load_state_dict(entries)


def test_gradients_reach_the_input_and_the_bias(backend):
    layer, x = make(backend, bias=True), torch.randn(2, 3, 96, requires_grad=True)
    dy, saved = torch.randn(2, 3, 20), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = layer(x)
    y.backward(dy)
    torch.testing.assert_close(x.grad, dy @ layer.dequantize())
    torch.testing.assert_close(layer.bias.grad, dy.sum((0, 1)))
    assert saved == []
    assert make(backend)(x).relu_().requires_grad


def test_function_transforms_and_tracing_see_the_product(backend):
    layer, x = make(backend), torch.randn(4, 96)
    torch.testing.assert_close(torch.func.jacrev(layer)(x[0]), layer.dequantize())
    assert_right(layer, x, torch.vmap(layer)(x))
    assert torch.equal(torch.jit.trace(lambda v: layer(v), x * 0)(x), layer(x))
    assert layer.backend == backend


def test_copies_give_the_same_output_and_share_nothing(backend):
    layer, x = make(backend, bias=True), torch.randn(3, 96)
    expected, file = layer(x), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    copies = (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.load(file, weights_only=False),
    )
    for twin in copies:
        assert twin.backend == backend
        assert torch.equal(twin(x), expected)
        twin.weight.zero_()
        twin.bias.data.zero_()
    assert torch.equal(layer(x), expected)


def test_casts_leave_the_scales_alone(backend):
    layer = make(backend, scheme="int8", bias=True)
    weight = layer.dequantize()
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        layer.to(dtype)
        assert layer.weight.dtype == layer.bias.dtype == dtype
        assert torch.equal(layer.dequantize(), weight)
    assert all(tensor.is_shared() for tensor in layer.share_memory().buffers())


def test_the_meta_device(backend):
    layer = make(backend)
    entries, weight = layer.state_dict(), layer.dequantize()
    assert layer.to("meta")(torch.empty(2, 96, device="meta")).shape == (2, 20)
    with pytest.raises(qbackends.WeightError, match="no values"):
        layer.to_empty(device="cpu")
    layer.load_state_dict(entries, assign=True)
    assert (layer.backend, torch.equal(layer.dequantize(), weight)) == (backend, True)


def test_the_state_dict_is_the_released_format_on_every_backend(backend):
    entries = {
        "weight": torch.tensor([1, 3, 4, 2, 0, 0, 0], dtype=torch.int32),
        "packed": torch.tensor([[0x3F0]], dtype=torch.int32),
        "scales": torch.tensor([[0.5, 10]], dtype=torch.float16),
        "zeros": torch.tensor([[1, 5]], dtype=torch.uint8),
    }
    layer = make(backend, 3, 1, "int8")
    layer.load_state_dict(entries)
    assert layer.dequantize().tolist() == [[-0.5, 7, -20]]
    torch.testing.assert_close(dict(layer.state_dict()), entries, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(3, 1).load_state_dict(entries, strict=False)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda entries: entries.pop("scales"), "'scales' is missing"),
        (lambda entries: entries.pop("zeros"), "needs zero points"),
        (lambda entries: entries.update(scales=entries["scales"] * torch.nan), "NaN"),
        (lambda entries: entries["weight"][0].fill_(3), "Upgrade qbackends"),
        (lambda entries: entries.update(make("reference", 96, 21).state_dict()), "20x96"),
    ],
)
def test_a_damaged_state_dict_is_refused_and_changes_nothing(backend, damage, message):
    layer, entries = make(backend), make(backend).state_dict()
    weight = layer.dequantize()
    damage(entries)
    with pytest.raises(qbackends.WeightError, match=message):
        layer.load_state_dict(entries, strict=False)
    assert torch.equal(layer.dequantize(), weight)


@pytest.mark.parametrize(
    ("x", "kind", "message"),
    [
        (torch.ones(3, 95), ValueError, r"\[3, 95\].*must be 96"),
        (torch.ones(3, 192), RuntimeError, r"\[3, 192\].*must be 96"),
        (torch.ones(()), ValueError, "must be 96"),
        (torch.ones(3, 96, dtype=torch.int64), TypeError, "torch.int64"),
        (torch.ones(3, 96, device="meta"), RuntimeError, "device meta.*on cpu"),
        ([1.0] * 96, TypeError, "a list"),
    ],
)
def test_bad_input_names_the_layer_and_demotes_nothing(backend, x, kind, message):
    model = qbackends.apply(nn.ModuleDict({"proj": nn.Linear(96, 8)}), backend=[backend, Minimal])
    with pytest.raises(kind, match=f"'proj'.*{message}") as caught:
        model.proj(x)
    assert isinstance(caught.value, qbackends.Error)
    assert model.proj.backend == backend


def test_int4_holds_at_most_4_6_bits_a_weight(backend):
    layer = make(backend, 1024, 256, "int4-g128")
    layer(torch.randn(3, 1024))
    held = [v for m in layer.modules() for v in (*vars(m).values(), *m._buffers.values())]
    size = sum(v.untyped_storage().nbytes() for v in held if isinstance(v, torch.Tensor))
    assert 4 < 8 * size / (1024 * 256) <= 4.6


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "outputs"), [(65536, 16), (32, 65536)])
def test_more_than_2_to_the_31_elements(backend, inputs, outputs):
    layer = make(backend, inputs, outputs, dtype=torch.bfloat16)
    x = torch.zeros(2**15 + 2, inputs, dtype=torch.bfloat16)
    x[-2:] = samples.exact_input(layer.spec, 2)
    assert_right(layer, x[-3:], layer(x)[-3:])
