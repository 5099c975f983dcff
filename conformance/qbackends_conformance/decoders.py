"""Random ``DecoderSpec``s on the backend's kernels, and the means to step through them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qbackends import LayerSpec, registry, samples
from qbackends.decode import Block, Decoder, DecoderSpec, KeyValues, Mlp, Norm, Part, Run

from .bench import rescaled
from .results import tally
from .subject import Subject, require, resized


class Builder:
    """Makes the parts of a model whose activations stay near 1.

    With ``floats``, only the head is quantized. No rounding of inputs then blurs a comparison.
    """

    def __init__(self, subject: Subject, base: LayerSpec, floats: bool) -> None:
        self.subject, self.base, self.floats = subject, base, floats
        self.generator = torch.Generator().manual_seed(subject.seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.base.device)

    def norm(self, width: int, **settings: Any) -> Norm:
        weight = 1 - settings.get("offset", 0) + 0.3 * self.normal(width)
        bias = self.normal(width).to(self.base.dtype) / 4 if settings.get("is_centered") else None
        return Norm(weight.to(self.base.dtype), 0.05, bias=bias, **settings)

    def part(self, outputs: int, inputs: int, extras: bool = False, is_head: bool = False) -> Part:
        """``extras`` are a bias, and act-order if it is quantized."""
        spec = resized(self.base, inputs, outputs)
        bias = self.normal(outputs).to(spec.dtype) / 4 if extras else None
        if (self.floats and not is_head) or not self.subject.accepts(spec):
            return Part((self.normal(outputs, inputs) * inputs**-0.5).to(spec.dtype), bias)
        weight = samples.random_weight(spec, int(torch.randint(999, (), generator=self.generator)))
        gain = inputs**-0.5 / float(weight.dequantize().square().mean().sqrt())
        kernel = self.subject.backend(rescaled(weight, gain), spec)
        perm = torch.randperm(inputs, generator=self.generator).to(spec.device) if extras else None
        return Part(kernel, bias, perm)

    def spec(
        self,
        hidden: int = 64,
        inner: int = 128,
        *,
        windows: Sequence[int | None] = (None, None),
        rotaries: Sequence[int | None] = (0, 1),
        norms: Sequence[str] = (),
        norm: dict[str, Any] | None = None,
        is_gated: bool = True,
        experts: int = 0,
        extras: bool = False,
        **fields: Any,
    ) -> DecoderSpec:
        """``norms`` are the optional ones of a block, and ``norm`` holds settings for all."""
        fields = {"heads": 4, "kv_heads": 2, "head_width": 32, "activation": "silu", **fields}
        heads, kv_heads, width = fields["heads"], fields["kv_heads"], fields["head_width"]

        def mlp() -> Mlp:
            up = tuple(self.part(inner, hidden, extras) for _ in range(1 + is_gated))
            return Mlp(up, (self.part(hidden, inner, extras),))

        blocks = tuple(
            Block(
                qkv=tuple(
                    self.part(n * width, hidden, extras) for n in (heads, kv_heads, kv_heads)
                ),
                out=(self.part(hidden, heads * width, extras),),
                scaling=1.5 * width**-0.5,
                window=window,
                rotary=rotary,
                mlps=tuple(mlp() for _ in range(experts or 1)),
                router=(Part(self.normal(experts, hidden) / 8),) if experts else (),
                **{
                    name: self.norm(width if name.endswith("_norm") else hidden, **norm or {})
                    for name in ("before_attention", "before_mlp", *norms)
                },
            )
            for window, rotary in zip(windows, rotaries, strict=True)
        )
        head = (self.part(80, hidden, extras, is_head=True),)
        fields = {"rotary_tables": 2, "rotary_width": width, **fields}
        return DecoderSpec(blocks, self.norm(hidden, **norm or {}), head, self.base.dtype, **fields)


class Stepper:
    """A decoder, with rotary tables and a check on what each step returns."""

    def __init__(self, kind: type[Decoder], spec: DecoderSpec) -> None:
        self.decoder, self.spec = kind(spec), spec
        steps = torch.linspace(0, 1, spec.rotary_width // 2)
        tables = [[*(base**-steps).tolist(), factor] for base, factor in ((1e4, 1.0), (30, 1.2))]
        self.rotary = torch.tensor(tables, device=spec.norm.weight.device)

    def run(self, x: Tensor, past: KeyValues | None = None, cached: int = 0, **changes: Any) -> Run:
        return Run(x.contiguous(), past, cached, cached + 5, self.rotary, len(x))._replace(
            **changes
        )

    def step(self, *runs: Run) -> list[tuple[KeyValues, Tensor]]:
        """Each run's cache, and its hidden states beside its logits."""
        before = [run.x.clone() for run in runs]
        pasts, hidden, logits = self.decoder.step(runs, True)
        kept = [run.kept for run in runs]
        require(logits is not None, "it gave no logits")
        assert logits is not None
        require(len(hidden) == len(logits) == sum(kept), f"it gave {len(hidden)} rows for {kept}")
        unchanged = (run.x.allclose(x, 0, 0, True) for run, x in zip(runs, before, strict=True))
        require(all(unchanged), "it wrote to its input")
        return list(zip(pasts, torch.cat([hidden, logits], dim=1).split(kept), strict=True))

    def feed(self, x: Tensor, sizes: Sequence[int], **changes: Any) -> tuple[KeyValues, Tensor]:
        """One sequence, cut into runs of these sizes."""
        past, cached, results = None, 0, []
        for chunk in x.split(list(sizes)):
            ((past, result),) = self.step(self.run(chunk, past, cached, **changes))
            cached += len(chunk)
            results.append(result)
        assert past is not None
        return past, torch.cat(results)


def decoder_of(subject: Subject) -> type[Decoder]:
    return registry.discover().decoders[subject.backend.name]


def accepted(
    subject: Subject, base: LayerSpec, floats: bool, **options: Any
) -> tuple[Stepper, Builder] | None:
    """A stepper and its builder; all quantized if the decoder takes no floats; or else None."""
    for builder in (Builder(subject, base, choice) for choice in dict.fromkeys([floats, False])):
        spec = builder.spec(**options)
        if (reason := decoder_of(subject).decline(spec)) is None:
            return Stepper(decoder_of(subject), spec), builder
        tally(subject.declined, reason)
    return None
