"""The bitsandbytes backend against bitsandbytes' own modules, on the same weights and inputs."""

import pytest
import torch

import qbackends

bnb = pytest.importorskip("bitsandbytes")

OURS, STOCK = "qbackends", "bitsandbytes' module"
SHAPES = [(576, 1536), (4096, 4096)]  # SmolLM2-135M's MLP, and Llama-7B's attention


def stock_layer(dense, scheme):
    sizes = (dense.in_features, dense.out_features)
    if scheme == "int8":
        layer = bnb.nn.Linear8bitLt(*sizes, bias=False, has_fp16_weights=False, threshold=6.0)
    else:
        layer = bnb.nn.Linear4bit(*sizes, bias=False, compress_statistics=False, quant_type=scheme)
    layer.load_state_dict(dense.state_dict())
    return layer.to("cpu").eval()


@pytest.fixture(scope="module", params=SHAPES, ids="{0[0]}x{0[1]}".format)
def dense(request):
    return torch.nn.Linear(*request.param, bias=False)


@pytest.fixture(scope="module", params=["int8", "nf4"])
def layers(request, dense):
    ours = qbackends.Linear.from_float(dense, request.param, backend="bitsandbytes")
    return {OURS: ours, STOCK: stock_layer(dense, request.param)}


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("rows", [1, 16, 256])
def test_no_slower_than_the_stock_module(race, layers, rows):
    spec = layers[OURS].spec
    x = torch.randn(rows, spec.in_features)
    x[:, ::300] = 20  # outlier columns, as real activations have
    calls = max(1, 2**24 // (spec.in_features * spec.out_features * -(-rows // 32)))

    def turn(layer):
        return lambda: len([layer(x) for _ in range(calls)])

    work = f"{spec.scheme}, {spec.in_features}->{spec.out_features}, {rows} rows"
    seconds = race.run(work, {name: turn(layer) for name, layer in layers.items()}, rounds=15)
    race.show("ms a call", {name: 1000 * value for name, value in seconds.items()})
    race.against(work, OURS, STOCK, least=1)
