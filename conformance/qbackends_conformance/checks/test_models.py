"""Models: tiny architectures against their float twins, serial and concurrent."""

from functools import partial

import torch

from ..bench import identical
from ..catalog import check
from ..interleave import together
from ..subject import Subject
from ..tiny import FAMILIES, Tiny, models


def _serial(tiny: Tiny) -> None:
    ids = tiny.ids(2, tiny.subject.pick(19, 3))
    with tiny.watched("logits"):
        tiny.close(tiny.logits(tiny.model, ids), tiny.logits(tiny.twin, ids))
    with tiny.watched("greedy generation"):
        tiny.judge(ids[:1], tiny.generate(ids[:1]))


@check("models", each=lambda _: [family.replace("_", "-") for family in FAMILIES])
def test_architecture(subject: Subject, choice: str) -> None:
    family = choice.replace("-", "_")
    for tiny in models(subject, family, FAMILIES.index(family)):
        _serial(tiny)
        lengths = subject.pick((3, 7, 7, 20), (2, 3))
        prompts = [tiny.ids(1, length, seed) for seed, length in enumerate(lengths)]
        request = partial(tiny.generate, max_new_tokens=subject.pick(6, 1))
        subject.case(f"{tiny.name}, {len(prompts)} concurrent requests on a cold model", 2)
        serial, cold = [request(ids) for ids in prompts], tiny.quantized()
        results = together([partial(request, ids, cold) for ids in prompts])
        for found, wanted in zip(results, serial, strict=True):
            identical(found.sequences, wanted.sequences, "the serial tokens")
            identical(torch.stack(found.logits), torch.stack(wanted.logits), "the serial logits")


@check("models")
def test_dtypes(subject: Subject) -> None:
    """A Llama in each other dtype that the backend accepts."""
    bases = subject.families(limit=1, dtypes=True)
    for base in subject.some(bases[::-1][:2], 1):
        if (tiny := Tiny(subject, base)).layers():
            _serial(tiny)
