import threading

import pytest
import torch

import qbackends
from helpers import BACKENDS, Minimal, breakable, logits, run_python, tiny, token_ids


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("family", "backend"),
    [("gemma3_text", "reference"), ("mixtral", "cpu")],
)
def test_one_graph_serves_every_length(family, backend):
    settings = {"tie_word_embeddings": True, "num_hidden_layers": 1, "num_local_experts": 3}
    model = qbackends.apply(tiny(family, use_cache=False, **settings), "int4", backend=backend)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in [(5, "default"), (9, "fail_on_recompile"), (40, "fail_on_recompile")]:
        ids = token_ids(length=length)
        with torch.compiler.set_stance(stance):
            assert torch.equal(logits(compiled, ids), logits(model, ids))


def test_t5_reads_a_weights_dtype_inside_the_graph():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=96, d_model=32, d_ff=64, num_layers=1, num_heads=2, d_kv=16)
    model = qbackends.apply(T5ForConditionalGeneration(config).eval())
    inputs = {"input_ids": token_ids(), "decoder_input_ids": token_ids(), "use_cache": False}
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(**inputs).logits, model(**inputs).logits)


def test_inductor_with_gradients():
    model = qbackends.apply(torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.GELU()), "int4")
    x = torch.randn(2, 3, 64, requires_grad=True)
    results = [f(x) for f in (model, torch.compile(model, fullgraph=True))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


@pytest.mark.parametrize("how", ["compile", "export", "strict export"])
def test_a_graph_made_without_gradients_gives_them_later(how):
    layer = qbackends.Linear.from_float(torch.nn.Linear(8, 4))
    x = torch.randn(2, 8)
    with torch.no_grad():
        if how == "compile":
            traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
        else:
            traced = torch.export.export(layer, (x,), strict=how != "export").module()
        assert torch.equal(traced(x), layer(x))
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (traced, layer)))


def test_a_kernel_that_holds_more_than_plain_data_still_compiles():
    class Locked(Minimal):
        def __init__(self, weight, spec):
            super().__init__(weight, spec)
            self.lock = threading.Lock()

        def matmul(self, x):
            with self.lock:
                return super().matmul(x)

    layer, x = qbackends.Linear.from_float(torch.nn.Linear(8, 8), backend=Locked), torch.ones(2, 8)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))


def test_a_failure_inside_a_graph_is_answered():
    layer = qbackends.Linear.from_float(torch.nn.Linear(8, 8), backend=(backend := breakable()))
    compiled, x = torch.compile(layer, fullgraph=True, backend="eager"), torch.ones(2, 8)
    expected = compiled(x)
    backend.error = RuntimeError("launch failed")
    with pytest.warns(qbackends.QuantWarning, match="launch failed"):
        torch.testing.assert_close(compiled(x), expected)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def test_an_exported_program_runs_in_another_process(tmp_path):
    for backend in BACKENDS:
        model = tiny(tie_word_embeddings=True, num_hidden_layers=1)
        qbackends.apply(model, "int4", backend=backend)
        shapes = ({1: torch.export.Dim.AUTO},)
        program = torch.export.export(Logits(model), (token_ids(),), dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / f"{backend}.pt2")
        ids = token_ids(length=12)
        torch.save((ids, logits(model, ids)), tmp_path / f"{backend}.pt")
    script = f"""
        import torch
        from qbackends import Linear

        for backend in {BACKENDS}:
            ids, expected = torch.load(f"{tmp_path}/{{backend}}.pt")
            program = torch.export.load(f"{tmp_path}/{{backend}}.pt2").module()
            torch.testing.assert_close(program(ids), expected)
    """
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr
