"""A layer's shortcut steps aside for whoever needs to see the call."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import qbackends
from qbackends_cpu import CpuLinear


def test_a_recorded_graph_and_forward_gradients_see_the_product():
    model = qbackends.apply(nn.Sequential(nn.Linear(32, 8)), backend="cpu")
    x, tangent = torch.randn(2, 3, 32)
    with torch.no_grad():
        assert torch.equal(make_fx(model)(tangent)(x), model(x))
        with forward_ad.dual_level():
            found = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))).tangent
        torch.testing.assert_close(found, torch.func.jvp(model, (x,), (tangent,))[1])


@pytest.mark.parametrize("where", ["subclass", "class", "layer"])
def test_the_shortcut_yields_to_a_replaced_matmul(monkeypatch, where):
    layer = qbackends.Linear.from_float(nn.Linear(32, 8, False), backend="cpu")
    kernel, real, x = layer.kernel, CpuLinear.matmul, torch.randn(2, 3, 32)
    expected = layer(x)
    assert torch.equal(kernel.shortcut(x), expected)

    def doubled(self, x):
        assert x.ndim == 2
        return 2 * real(self, x)

    if where == "subclass":
        kernel.__class__ = type("Doubling", (CpuLinear,), {"matmul": doubled})
    elif where == "class":
        monkeypatch.setattr(CpuLinear, "matmul", doubled)
    else:
        kernel.matmul = lambda x: doubled(kernel, x)
    assert torch.equal(layer(x), 2 * expected)
