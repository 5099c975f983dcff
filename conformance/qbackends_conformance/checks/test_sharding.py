"""Sharding: the weights that tensor parallelism and fused layers hand to a backend."""

from dataclasses import replace

import torch

from qbackends.nn import slicing

from ..bench import Bench, unpacks_to
from ..catalog import check
from ..subject import Subject, resized


@check("sharding")
def test_output_slices(subject: Subject) -> None:
    """A weight whose tensors are views: some of the rows of a larger one."""
    for spec in subject.families(192, 32, limit=4):
        bench, count = Bench(subject, spec), spec.out_features
        whole = Bench(subject, subject.near(spec, spec.in_features, 2 * count + 1))
        if whole.spec.in_features != spec.in_features or whole.spec.out_features <= 2 * count:
            continue
        for rows in (slice(count + 1, 2 * count + 1), slice(0, 2 * count, 2)):
            bench.weight = whole.weight.select(rows)
            subject.doing(f"{spec}, at construction from a view")
            bench.kernel = subject.backend(bench.weight, spec)
            bench.verify(bench.input(3), f"outputs {rows.start}:{rows.stop}:{rows.step or 1}")
            unpacks_to(bench.kernel, bench.weight)


@check("sharding")
def test_input_slices(subject: Subject) -> None:
    """Each rank's share of the inputs, where the split may cut groups into smaller ones."""
    for base in subject.families(768, 32, limit=5):
        whole = Bench(subject, base).weight
        rows = torch.arange(base.out_features, device=base.device)
        for ranks in subject.some([2, 4, 8], 1):
            columns = torch.arange(base.in_features, device=base.device).chunk(ranks)[-1]
            shard = slicing.cut(whole, rows, columns, "")
            spec = replace(resized(base, len(columns), len(rows)), scheme=shard.scheme)
            if subject.accepts(spec):
                bench = Bench(subject, spec, shard)
                bench.verify(bench.input(3), f"the last of {ranks} ranks")
