"""An int8 backend that multiplies by the codes, then scales each output once."""

import torch

import qbackends


class TutorialLinear(qbackends.QuantLinear):
    name = "tutorial"
    priority = -1  # used only by name, until it is faster than the reference

    @classmethod
    def decline(cls, spec: qbackends.LayerSpec) -> str | None:
        if spec.scheme != qbackends.Scheme.parse("int8"):
            return "it has a kernel for one scale a row only; use the scheme 'int8'"
        return "it sums in float32; use that dtype" if spec.dtype == torch.float64 else None

    def __init__(self, weight: qbackends.QuantWeight, spec: qbackends.LayerSpec) -> None:
        super().__init__(weight, spec)
        del self.packed
        self.codes: torch.Tensor
        self.register_buffer("codes", (weight.codes().short() - 128).char().T.contiguous())

    def unpack(self) -> qbackends.QuantWeight:
        codes = self.codes.T.short() + 128
        return qbackends.QuantWeight.from_codes(self.spec.scheme, codes, self.scales)

    def matmul(self, x: torch.Tensor) -> torch.Tensor:
        return (x.float() @ self.codes.float() * self.scales.T).to(x.dtype)


@qbackends.hookimpl
def qbackends_quant_linears() -> list[type[qbackends.QuantLinear]]:
    return [TutorialLinear]
