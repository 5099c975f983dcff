"""Backends that get a shape or a number wrong."""

from dataclasses import replace

import torch
from planted_base import Right, Rounding, caught_by


@caught_by("shapes/inputs")
class DropsTheInputTail(Right):
    def matmul(self, x):
        whole = x.shape[1] // 8 * 8
        return self.product(x[:, :whole], self.dense()[:, :whole])


@caught_by("shapes/inputs")
class ReadsPastTheRow(Right):
    """An unmasked load, which zero weights hide unless what lies beyond is NaN."""

    def matmul(self, x):
        spare = -x.shape[1] % 8
        beyond = x.as_strided((len(x), x.shape[1] + spare), (x.shape[1], 1))
        return self.product(beyond, torch.nn.functional.pad(self.dense(), (0, spare)))


@caught_by("shapes/outputs")
class LeavesTheLastOutputUnwritten(Right):
    def matmul(self, x):
        y = self.product(x)
        kept = y.shape[1] - (y.shape[1] % 16 == 1)
        return torch.cat([y[:, :kept], x.new_empty(len(x), y.shape[1] - kept)], dim=1)


@caught_by("shapes/outputs")
class IndexesOutputsIn16Bits(Right):
    def matmul(self, x):
        return self.product(x)[:, torch.arange(self.spec.out_features) % 2**16]


@caught_by("shapes/schemes")
class AddsToUninitialisedMemory(Right):
    def matmul(self, x):
        return x.new_empty(len(x), self.spec.out_features).mul_(0).add_(self.product(x))


@caught_by("shapes/schemes")
class BorrowsAScaleForThePartialGroup(Right):
    def dense(self):
        weight = self.unpack()
        scales = weight.scales.clone()
        if weight.in_features % 64 and scales.shape[1] > 1:
            scales[:, -1] = scales[:, -2]
        return replace(weight, scales=scales).dequantize()


@caught_by("shapes/schemes")
class AlwaysAnswersInFloat32(Right):
    def matmul(self, x):
        return self.product(x.float())


@caught_by("shapes/rows")
class WrongInOneRowRegime(Right):
    def matmul(self, x):
        return self.product(x.flip(0) if 96 < len(x) < 112 else x)


@caught_by("shapes/rows")
class StopsAt4096Rows(Right):
    def matmul(self, x):
        y = self.product(x)
        y[4096:] = 0
        return y


@caught_by("shapes/alignment")
class AssumesAlignment(Right):
    def matmul(self, x):
        if x.data_ptr() % 16:
            raise RuntimeError("misaligned address")
        return self.product(x)


@caught_by("shapes/generated")
class WrongWhereThreeTailsMeet(Right):
    def matmul(self, x):
        sizes = (len(x), self.spec.in_features, self.spec.out_features)
        return self.product(x) * (2 if all(size > 32 and size % 4 for size in sizes) else 1)


@caught_by("shapes/founding")
class FailsAtTheLlamaShape(Right):
    @classmethod
    def decline(cls, spec):
        sizes = (spec.in_features, spec.out_features)
        quick = max(sizes) <= 128 or sizes == (5120, 5120)
        return super().decline(spec) if quick else "these would only make the test slow"

    def matmul(self, x):
        if (len(x), self.spec.in_features, self.spec.out_features) == (72, 5120, 5120):
            raise RuntimeError("cublasLt ran into an error: status 15")
        return self.product(x)


@caught_by("tolerance/random-inputs")
class ATenthOfAPercentOff(Right):
    def matmul(self, x):
        return self.product(x) * 1.001


@caught_by("tolerance/random-inputs")
class HidesBehindActivationBits(ATenthOfAPercentOff):
    activation_bits = 8


@caught_by("tolerance/random-inputs")
class RoundsWithoutSaying(Rounding):
    activation_bits = None


@caught_by("tolerance/random-inputs")
class DequantizesToFloat16(Right):
    def dense(self):
        return super().dense().half().float()


@caught_by("tolerance/random-inputs")
class SharesOneScaleBetweenRows(Rounding):
    def rounded(self, x):
        step = x.float().abs().max() / 127
        return (x / step).round(), step


@caught_by("tolerance/gain")
class TruncatesItsInputs(Rounding):
    def rounded(self, x):
        _, step = super().rounded(x)
        return (x / step * 1.00001).trunc(), step


@caught_by("tolerance/gain")
class OnePercentOffInBfloat16(Right):
    def dense(self):
        return super().dense() * (1.01 if self.spec.dtype == torch.bfloat16 else 1)


@caught_by("tolerance/outliers")
class DropsValuesAtTheThreshold(Right):
    def matmul(self, x):
        return self.product(x * (x.abs() > 6) + x * (x.abs() < 6))


@caught_by("tolerance/mixed-dtypes")
class OnlyClaimsMixedDtypes(Right):
    mixed_dtypes = True

    def matmul(self, x):
        return self.product(x).to(self.spec.dtype)


@caught_by("tolerance/outliers")
class ClipsOutliers(Right):
    def matmul(self, x):
        return self.product(x.clamp(-500, 500))


@caught_by("tolerance/extremes")
class PassesBfloat16ThroughFloat16(Right):
    def matmul(self, x):
        return self.product(x.half().to(x.dtype) if x.dtype == torch.bfloat16 else x)


@caught_by("tolerance/extremes")
class DividesByAZeroRow(Rounding):
    def rounded(self, x):
        step = x.float().abs().amax(1, keepdim=True) / 127
        return (x / step).round(), step


@caught_by("tolerance/not-finite")
class SwallowsNaN(Right):
    def matmul(self, x):
        return self.product(x.nan_to_num())


@caught_by("tolerance/not-finite")
class SpreadsNaN(Right):
    def matmul(self, x):
        return self.product(x) + 0 * x.max()


@caught_by("tolerance/saturation")
class SaturatesInt16(Rounding):
    """Eight products of 4-bit codes fit twice over in int16, but 32 do not."""

    schemes = ("int4-g64",)

    def matmul(self, x):
        weight, (codes, step) = self.unpack(), self.rounded(x)
        a, b = codes.unflatten(1, (-1, 32)), weight.codes().float().unflatten(1, (-1, 32))
        sums = torch.einsum("mgk,ngk->mng", a, b).clamp(-32768, 32767)
        sums -= a.sum(2).unsqueeze(1) * weight.zeros.repeat_interleave(2, 1)
        return ((sums * weight.scales.repeat_interleave(2, 1)).sum(2) * step).to(x.dtype)


@caught_by("tolerance/long-sums")
class AccumulatesInTheInputDtype(Right):
    def matmul(self, x):
        blocks = zip(x.split(128, 1), self.dense().split(128, 1), strict=True)
        return sum(self.product(*block) for block in blocks)


@caught_by("tolerance/long-sums")
class ScalesAfterNarrowing(Right):
    schemes = ("int8",)

    def matmul(self, x):
        sums = self.product(x, self.unpack().codes().float() - 128)
        return (sums.float() * self.scales.float().T).to(x.dtype)


@caught_by("tolerance/unusual-weights")
class LosesTheSignOfScales(Right):
    def dense(self):
        return replace(self.unpack(), scales=self.scales.abs()).dequantize()


@caught_by("tolerance/unusual-weights", "tolerance/unpack")
class KeepsScalesInFloat16(Right):
    def __init__(self, weight, spec):
        super().__init__(replace(weight, scales=weight.scales.half()), spec)


@caught_by("tolerance/unusual-weights")
class WrapsAZeroPointOfZero(Right):
    """GPTQ files store the zero point less one, in four bits."""

    schemes = ("int4-g64",)

    def dense(self):
        return replace(self.unpack(), zeros=((self.zeros - 1) & 15) + 1).dequantize()


@caught_by("tolerance/embedding-rows")
class SortsItsRows(Right):
    def rows(self, index):
        return super().rows(index.sort().values)


@caught_by("tolerance/thread-counts")
class SplitsSumsByThreadCount(Right):
    def matmul(self, x):
        parts = torch.get_num_threads()
        blocks = zip(x.chunk(parts, 1), self.dense().chunk(parts, 1), strict=True)
        return sum(self.product(*block) for block in blocks)


@caught_by("hardware/isa=narrow")
class WrongOnOneInstructionSet(Right):
    settings, isa, schemes = ("isa",), "wide", ("int8",)

    @classmethod
    def variants(cls):
        return ["isa=wide", "isa=narrow"]

    def matmul(self, x):
        return self.product(x) * (1.01 if self.isa == "narrow" else 1)


@caught_by("hardware/sm_70")
class SpillsOnOneCard(Right):
    @classmethod
    def compile_targets(cls):
        return ["sm_70"]

    @classmethod
    def compile_for(cls, target, full):
        yield "gemv: 40 registers"
        raise RuntimeError("gemm spills 512 bytes")


@caught_by("models/llama", "generation/padded-batch", "generation/static-cache")
class WrongOnRealActivations(Right):
    """It passes the trial run, whose inputs are small."""

    def matmul(self, x):
        return self.product(x.clamp(-2, 2))


@caught_by("models/t5", "generation/beams", "generation/assisted", "compile/fullgraph")
class RaisesAfterItsTrial(Right):
    """Fallback must not turn this into a pass."""

    def matmul(self, x):
        if x.abs().max() > 1:
            raise RuntimeError("launch failed")
        return self.product(x)


@caught_by("modes/default-dtype")
class AllocatesInTheDefaultDtype(Right):
    def matmul(self, x):
        return torch.zeros(len(x), self.spec.out_features).add_(self.product(x)).to(x.dtype)


@caught_by("tolerance/shortcut")
class ShortcutIgnoresStrides(Right):
    def shortcut(self, x):
        if x.shape != (6, self.spec.in_features):
            return None
        return self.product(x.as_strided(x.shape, (x.shape[1], 1)))


@caught_by("tolerance/input-gradient")
class GradientDropsAPartialTile(Right):
    def input_gradient(self, grad):
        whole = grad.shape[1] // 8 * 8
        return (grad[:, :whole].float() @ self.dense()[:whole]).to(grad.dtype)


@caught_by("tolerance/fused-matmuls")
class FusesWithTheFirstKernel(Right):
    @staticmethod
    def fused_matmuls(kernels, x, **steps):
        if any(step is not None for step in steps.values()) or x.shape[:2] != (1, 1):
            return None
        return [kernels[0].product(x[0])[None] for _ in kernels]


@caught_by("tolerance/rms-norm")
class NormForgetsEpsilon(Right):
    @staticmethod
    def rms_norm(x, weight, eps):
        return (weight * x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


@caught_by("tolerance/rotate")
class RotatesEveryBatchByTheFirst(Right):
    @staticmethod
    def rotate(x, cos, sin):
        low, high = x.chunk(2, -1)
        return x * cos[0] + torch.cat([-high, low], -1) * sin[0]
