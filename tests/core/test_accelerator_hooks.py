"""What a backend may say or do for an accelerator's sake: its rank, its gradient, CUDA graphs."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import qbackends
from helpers import Minimal, install_plugin
from qbackends import LayerSpec, Linear, Scheme, registry, samples
from qbackends.nn import ops

SPEC = LayerSpec(Scheme.parse("int4-g32"), 64, 24, torch.device("cpu"), torch.float32)
WEIGHT = samples.random_weight(SPEC)


class Differentiates(Minimal):
    calls = 0

    def input_gradient(self, grad):
        assert not torch.is_autocast_enabled("cpu")
        type(self).calls += 1
        return (grad.detach().float() @ self.unpack().dequantize()).to(grad.dtype)


def gradient(layer, **options):
    x, dy = torch.randn(5, 64, requires_grad=True), torch.randn(5, 24, requires_grad=True)
    (dx,) = torch.autograd.grad(layer(x), x, dy, **options)
    torch.testing.assert_close(dx, dy @ WEIGHT.dequantize())
    return dx, dy


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_goes_through_the_kernels_gradient(compiled):
    layer = Linear(WEIGHT, backend=Differentiates)
    before = Differentiates.calls
    gradient(torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)
    assert Differentiates.calls == before + 1


def test_a_gradient_can_still_be_differentiated():
    dx, dy = gradient(Linear(WEIGHT, backend=Differentiates), create_graph=True)
    (second,) = torch.autograd.grad(dx.sum(), dy)
    torch.testing.assert_close(second, WEIGHT.dequantize().sum(1).expand(5, 24))


def test_a_wrong_gradient_fails_the_trial():
    class Halved(Differentiates):
        def input_gradient(self, grad):
            return super().input_gradient(grad) / 2

    with pytest.raises(qbackends.BackendError, match=r"input_gradient\(\) does not give"):
        Linear(WEIGHT, backend=Halved)


def test_a_gradient_that_raises_is_answered_with_a_warning(monkeypatch):
    layer = Linear(WEIGHT, backend=Differentiates)
    monkeypatch.setattr(Differentiates, "input_gradient", lambda self, grad: 1 / 0)
    with pytest.warns(qbackends.QuantWarning, match="failed in a backward pass.*ZeroDivision"):
        gradient(layer)


def test_another_dtype_on_the_slow_path_is_reported():
    layer, x = Linear(WEIGHT, backend=Minimal, dtype=torch.float16), torch.randn(3, 64)
    with (
        torch.autocast("cpu", torch.bfloat16),
        pytest.warns(qbackends.QuantWarning, match="takes only.*float16.*slowly"),
    ):
        y = layer(x)
    torch.testing.assert_close(y, (x.bfloat16().float() @ WEIGHT.dequantize().T).bfloat16())


@pytest.mark.parametrize(
    ("scheme", "device", "chosen"),
    [("nf4", "cuda", True), ("fp4", "cuda", True), ("int8", "cuda", False), ("nf4", "cpu", False)],
)
def test_bitsandbytes_is_automatic_only_for_code_books_on_cuda(scheme, device, chosen):
    spec = replace(SPEC, scheme=Scheme.parse(scheme), device=torch.device(device))
    names = [backend.name for backend in registry.automatic(spec)]
    assert ("bitsandbytes" in names) == chosen
    assert not chosen or names.index("bitsandbytes") < names.index("reference")


def test_a_priority_that_raises_is_reported_and_stops_no_other_plugin(tmp_path, monkeypatch):
    source = """
        import qbackends

        class Kernel(qbackends.QuantLinear):
            name, priority = "unranked", -1
            priority_for = classmethod(lambda cls, spec: 1 / 0)

        @qbackends.hookimpl
        def qbackends_quant_linears():
            yield Kernel
    """
    install_plugin(tmp_path, "unranked", source)
    monkeypatch.syspath_prepend(tmp_path)
    (row,) = qbackends.report(Linear(WEIGHT)).layers
    assert "unranked failed its trial run: ZeroDivisionError" in row.reason


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="torch has no such tag")
@pytest.mark.parametrize("name", ["matmul", "rows"])
@pytest.mark.parametrize("capturable", [False, True])
def test_only_a_capturable_backend_enters_a_cuda_graph(name, capturable):
    from torch.fx.experimental.proxy_tensor import make_fx

    real = Linear(WEIGHT, backend="reference").kernel
    on_a_card = replace(SPEC, device=torch.device("cuda"))
    kernel = SimpleNamespace(**vars(real) | {"spec": on_a_card, "capturable": capturable})
    x = torch.randn(2, 64) if name == "matmul" else torch.arange(2)
    graph = make_fx(lambda x: ops.in_graph(name, kernel, x))(x).graph
    (operator,) = [node.target for node in graph.nodes if node.op == "call_function"]
    assert (torch.Tag.cudagraph_unsafe in operator.tags) != capturable
