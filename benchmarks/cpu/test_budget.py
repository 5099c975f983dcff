"""Size budgets against llama.cpp's files and uniform schemes: quality, cost and decoding speed."""

import pytest

import qbackends

from . import models
from .shrinking import Shrinking, weight_bytes

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::qbackends.QuantWarning")]
TEXTS = {"wikitext": "WikiText KL", "chat": "chat KL", "code": "code KL"}
WINDOWS = {models.SMALL: 32, models.SIZES["1.7B"]: 32}
"""Of 512 calibration tokens. The other models get 8."""


@pytest.fixture
def shrinking(request):
    text = request.config.getoption("text")
    if not text.with_name("wikitext2-valid.txt").is_file():
        pytest.skip("pass WikiText-2's raw test split as --text, beside wikitext2-valid.txt")
    folder = request.config.getoption("files") or request.config.cache.mkdir("shrinking")
    return lambda model: Shrinking(model, WINDOWS.get(model, 8), text.parent, folder)


def score(race, title, model, make, texts=TEXTS, dequantize=False):
    """Show the size and KL of each file that ``make`` gives by name. Returns the WikiText KL."""
    files = race.benchmark.pedantic(make, rounds=1)
    race.record["title"] = title
    race.show("MB", {name: weight_bytes(path) / 1e6 for name, path in files.items()})
    for text in texts:
        kl = {
            name: model.kl(path, text, dequantize and path.suffix == ".gguf")
            for name, path in files.items()
        }
        race.show(TEXTS[text], kl)
    ours = {name: model.cost(path) for name, path in files.items() if "llama.cpp" not in name}
    for column in ("CPU seconds", "peak, MiB"):
        race.show(column, {name: cost[column] for name, cost in ours.items()})
    return race.record["figures"][TEXTS["wikitext"]]


def test_135m(race, shrinking):
    model = shrinking(models.SMALL)

    def make():
        kinds = ("IQ4_NL", "Q4_K_M", "Q5_K_M")
        files = {f"llama.cpp, {kind}": model.theirs(kind) for kind in kinds}
        for way, calibrated in (("calibrated", True), ("no data", False)):
            for size in ("89.9MB", "103.7MB"):
                files[f"{way}, {size}"] = model.ours("--size", size, calibrated=calibrated)
        return files | {"calibrated GGUF, 89.9MB": model.ours("--size", "89.9MB", gguf=True)}

    kl = score(race, "SmolLM2-135M-Instruct", model, make, dequantize=True)
    limits = {"calibrated, 89.9MB": 0.032}
    limits |= {"calibrated, 103.7MB": 0.013, "no data, 89.9MB": 0.075}
    for name, most in (limits | {"calibrated GGUF, 89.9MB": 0.05}).items():
        race.target(f"135M, KL, {name}", kl[name], most=most)
    seconds = race.record["figures"]["CPU seconds"]
    share = seconds["no data, 89.9MB"] / seconds["calibrated, 89.9MB"]
    race.target("135M, CPU time with no data over calibrated", share, most=0.333)


def test_1_7b(race, shrinking):
    model = shrinking(models.SIZES["1.7B"])

    def make():
        theirs = model.theirs("Q4_K_M")
        return {
            "llama.cpp, Q4_K_M": theirs,
            "calibrated": model.ours("--size", weight_bytes(theirs)),
            "calibrated GGUF": model.ours("--size", weight_bytes(theirs), gguf=True),
            "calibrated, 3.8 bits": model.ours("--size", "3.8bits"),
        }

    kl = score(race, "SmolLM2-1.7B-Instruct", model, make)
    limits = {"calibrated": 0.667, "calibrated GGUF": 0.667, "calibrated, 3.8 bits": 1}
    for name, most in limits.items():
        race.target(
            f"1.7B, KL over Q4_K_M's, {name}", kl[name] / kl["llama.cpp, Q4_K_M"], most=most
        )


@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-160m"])
def test_other_families(race, shrinking, name):
    """Against int4 with an int8 head and table, in the same bytes."""
    model, short = shrinking(name), name.split("/")[1]
    uniform = ("--scheme", "int4-g64", "--embedding", "int8", "--format", "qbackends")

    def make():
        files = {}
        for way, calibrated in (("calibrated", True), ("no data", False)):
            plain = files[f"{short}, int4, {way}"] = model.ours(*uniform, calibrated=calibrated)
            size = ("--size", weight_bytes(plain))
            files[f"{short}, a size, {way}"] = model.ours(*size, calibrated=calibrated)
        return files

    kl = score(race, short, model, make, ["wikitext", "code"])
    for way in ("calibrated", "no data"):
        share = kl[f"{short}, a size, {way}"] / kl[f"{short}, int4, {way}"]
        race.target(f"{short}, KL over uniform int4's, {way}", share, most=1)


@pytest.mark.parametrize("size", models.SIZES)
def test_decoding(race, shrinking, size):
    """Each uniform model is within 2% of the budgeted one's bytes."""
    model = shrinking(models.SIZES[size])
    uniform = {"int4-g32, int8 head": {"scheme": "int4-g32"}}
    if size == "135M":
        path = model.ours("--size", "89.9MB")
        uniform["int5-g64"] = {"scheme": "int5-g64", "head": "int5-g64"}
    else:
        path = model.ours("--size", weight_bytes(model.theirs("Q4_K_M")))
    loaded = {name: qbackends.load(model.model, **options) for name, options in uniform.items()}
    loaded["a size"] = qbackends.load(path)
    contenders = {name: models.Transformers(each) for name, each in loaded.items()}
    count, rounds = (64, 9) if size == "135M" else (24, 7)
    *_, work = models.chat(race, size, contenders, 1, 32, count, rounds)
    for name in uniform:
        race.against(work, "a size", name, 0.9)
