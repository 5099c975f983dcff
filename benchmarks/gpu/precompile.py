"""Compile one share of the Triton kernels that conformance uses: ``precompile.py INDEX COUNT``.

Every check takes the schemes in the same order, so on a cold cache all processes would compile the
same kernel at the same time, and one of them would go on to compile all the others.
"""

import sys

import torch

from qbackends import registry, samples
from qbackends_conformance.subject import COMMON, Subject


def main(index: int, count: int) -> None:
    backend = registry.find("triton")
    device = torch.device("cpu" if backend.interpreted else "cuda:0")
    layers = []
    for kind in (backend, *(registry.find(f"triton:{each}") for each in backend.variants())):
        subject = Subject(kind, device)
        small = subject.formats()  # a layer of one group has kernels of its own
        wider = [subject.near(spec, 3 * (spec.scheme.group_size or 64), 32) for spec in small]
        specs = [*subject.families(256, 32, dtypes=True), *wider, *small]
        layers += [(kind, spec) for spec in subject.some(list(dict.fromkeys(specs)), 2)]
    layers.sort(key=lambda layer: layer[1].scheme not in COMMON)  # every check needs these
    for kind, spec in layers[index::count]:
        kernel = kind(samples.random_weight(spec), spec)
        for rows in (1, 3):
            kernel.matmul(samples.exact_input(spec, rows))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
