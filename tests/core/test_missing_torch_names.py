"""A release of torch that renames a private function costs speed and one warning, nothing more."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys, warnings
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

name = sys.argv[1]
owner = forward_ad if name == "_current_level" else torch._C
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    # After a rename torch's own code would still work, so the name comes back after the import.
    value = getattr(owner, name)
    delattr(owner, name)
    from qbackends import Linear, QuantWarning
    setattr(owner, name, value)
    assert not caught, caught

    torch.manual_seed(0)
    layer = Linear.from_float(torch.nn.Linear(64, 32), "int4").requires_grad_(False)
    backend, weight = layer.backend, layer.weight.clone()
    x, other = torch.randn(2, 3, 64)

    def exact(x):
        return torch.nn.functional.linear(x, weight, layer.bias)

    def autocast(f):
        with torch.autocast("cpu", torch.bfloat16):
            return f(x)

    def dual(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, other))).tangent

    def second_derivative(f):
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(f(leaf).square().sum(), leaf, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), leaf)

    for use in (
        lambda f: f(x),
        autocast,
        dual,
        second_derivative,
        lambda f: torch.vmap(f)(x),
        lambda f: torch.func.jvp(f, (x,), (other,)),
        lambda f: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f: torch.jit.trace(lambda x: f(x), x)(other),
        lambda f: make_fx(lambda x: f(x))(x)(other),
    ):
        assert_close(use(layer), use(exact), atol=0.05, rtol=0.05)
    assert layer.backend == backend
    assert layer.to("meta")(x.to("meta")).shape == (3, 32)

ours = [str(warning.message) for warning in caught if warning.category is QuantWarning]
assert len(ours) == 1 and name in ours[0], ours
"""


@pytest.mark.parametrize(
    "name",
    [
        "_is_any_autocast_enabled",
        "_is_torch_function_mode_enabled",
        "_is_tracing",
        "_len_torch_dispatch_stack",
        "_are_functorch_transforms_active",
        "_current_level",
        "_set_throw_on_mutable_data_ptr",
    ],
)
def test_results_stay_right_without(name):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", SCRIPT, name]
    result = subprocess.run(command, capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stderr
