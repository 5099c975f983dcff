"""What one family must do."""

import copy
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from families import build, forward, generate

import qbackends
from helpers import dequantized_twin, distance, layers, own_code

# The float model differs by int8 rounding. The twin holds the same rounded weights, so it differs
# only by the order of sums, and on the cpu backend by inputs that are rounded to 16 bits.
NEAR_FLOAT, NEAR_TWIN, SAME = 0.05, 2e-3, 1e-4
NO_FLOAT = "no float model"


@dataclass
class Result:
    """``verdict`` is "passes", "refused" (an error of ours), "crashes", "wrong" or NO_FLOAT."""

    family: str
    task: str
    verdict: str = "passes"
    notes: list[str] = field(default_factory=list)
    quantized: float | None = None
    from_float: float | None = None
    from_twin: float | None = None
    int4_format: str | None = None
    trace: str = ""

    @contextmanager
    def step(self, name):
        """Note a failure, and go on to the next step."""
        try:
            yield
        except Exception as error:
            kinds = {AssertionError: "wrong", qbackends.Error: "refused", Exception: "crashes"}
            verdict = next(word for kind, word in kinds.items() if isinstance(error, kind))
            if self.verdict in ("passes", "refused"):
                self.verdict = verdict
            self.notes.append(f"{name}: {_brief(error)}")
            self.trace += traceback.format_exc()


def check(family, task):
    result = Result(family, task)
    try:
        original = build(family, task)
        expected = forward(original)
        if not (expected.isfinite().all() and expected.std() > 0):
            raise ValueError("its logits are constant or not finite")
    except Exception as error:
        return Result(family, task, NO_FLOAT, [_brief(error)], trace=traceback.format_exc())
    with tempfile.TemporaryDirectory() as folder:
        with result.step("int8"):
            _defaults(original, expected, Path(folder), result)
        with result.step("int4"):
            _int4(original, Path(folder), result)
    result.notes = [note.replace(folder, "") for note in result.notes]
    return result


def _defaults(original, expected, folder, result):
    model = qbackends.apply(copy.deepcopy(original))
    assert layers(model), "nothing was quantized"
    logits, twin = forward(model), dequantized_twin(original, model)
    packed = sum(layer.in_features * layer.out_features for layer in layers(model).values())
    result.quantized = packed / (packed + _float_weights(model))
    # The median leaves out tokens that rounding sends to another expert.
    result.from_float = float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())
    assert 0 < result.from_float < NEAR_FLOAT, f"{result.from_float:.2g} from the float model"
    backend, exact = None, forward(twin)
    if distance(logits, exact) > NEAR_TWIN:
        # A family that rounds or ranks its own activations turns the least change into a jump.
        backend = "reference"
        logits = forward(qbackends.apply(model, backend=backend))
        _expect(logits, exact, SAME, "its twin")
        result.notes.append("equals its twin on the reference backend only")
    with result.step("generate"):
        _generate(model, twin, result)
    with result.step("save"):
        qbackends.save(model, folder / "int8")
        _expect(forward(_load(folder / "int8", backend=backend)), logits, 0, "what was saved")
    with result.step("save_pretrained"):
        model.save_pretrained(folder / "pretrained")
        again = type(original).from_pretrained(folder / "pretrained")
        again = qbackends.apply(again, backend=backend) if backend else again
        # Some families take another path once from_pretrained has marked them as quantized.
        _expect(forward(again), logits, NEAR_TWIN, "what was saved")
    with result.step("load as int8"):
        original.save_pretrained(folder / "float")
        again = _load(folder / "float", scheme="int8", backend=backend)
        _expect(forward(again), logits, 0, "apply")
    with result.step("back to float"):
        qbackends.save(model, folder / "dequantized", "float")
        _expect(forward(_load(folder / "dequantized")), exact, SAME, "its twin")
        _expect(forward(qbackends.dequantize(model)), exact, SAME, "its twin")
        assert model.state_dict().keys() == original.state_dict().keys(), "it has other tensors"


def _int4(original, folder, result):
    """Coarse weights on the exact backend, where reading a stale float weight stands out."""
    model = qbackends.apply(copy.deepcopy(original), "int4", head=None, backend="reference")
    logits = forward(model)
    result.from_twin = _expect(logits, forward(dequantized_twin(original, model)), SAME, "its twin")
    result.int4_format = qbackends.save(model, folder / "int4")
    _expect(forward(_load(folder / "int4", backend="reference")), logits, 0, "what was saved")


def _generate(model, twin, result):
    for use_cache in (True, False):
        try:
            expected = generate(twin, use_cache)
        except Exception:
            continue
        result.notes += ["in float too, it generates only with no cache"] * (not use_cache)
        found = generate(model, use_cache)
        _expect(found, expected, NEAR_TWIN, "its twin")
        _expect(found, generate(own_code(model), use_cache), NEAR_TWIN, "its own code")
        return
    result.notes.append("in float too, it does not generate from this prompt")


def _load(path, **options):
    return qbackends.load(path, dtype=torch.float32, **options)


def _expect(logits, expected, limit, what):
    found = distance(logits, expected)
    assert found <= limit, f"{found:.2g} from {what}"
    return found


def _float_weights(model):
    """The weights left in float matrices, other than lookup tables and convolutions."""
    return sum(
        parameter.numel()
        for module in model.modules()
        if not isinstance(module, torch.nn.Embedding | torch.nn.modules.conv._ConvNd)
        for parameter in module.parameters(recurse=False)
        if sum(length > 1 for length in parameter.shape) > 1
    )


def _brief(error):
    text = " ".join(str(error).split())[:240]
    return text if isinstance(error, AssertionError) else f"{type(error).__name__}: {text}"
