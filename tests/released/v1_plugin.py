"""A plugin written against version 1, which trusts that contract. It is never updated.

Like most plugins, it accepts whatever it does not know to be a problem. So it checks each scheme
and weight that it is offered, and stops the process if the contract did not name them.
"""

import dataclasses

import torch

import qbackends


class Breach(BaseException):
    """It is no ``Exception``, which the core would take for an ordinary failed trial."""


def check(scheme):
    known = ("bits", "group_size", "symmetric", "codebook")
    plain = scheme.bits in (2, 3, 4, 8) and scheme.codebook in (None, "nf4", "fp4")
    if not plain or scheme != qbackends.Scheme(*(getattr(scheme, name) for name in known)):
        raise Breach(f"version 1 of the contract has no scheme {scheme!r}")


class ReleasedLinear(qbackends.QuantLinear):
    name = "released"
    priority = 1000
    settings = ("gain",)
    gain = 1.0

    @classmethod
    def decline(cls, spec):
        check(spec.scheme)
        return None if spec.device.type == "cpu" else "it runs on the CPU; move the model there"

    def __init__(self, weight, spec):
        check(weight.scheme)
        held = {f.name for f in dataclasses.fields(weight) if getattr(weight, f.name) is not None}
        if held - {"scheme", "in_features", "packed", "scales", "zeros"}:
            raise Breach(f"version 1 of the contract has no weight with {sorted(held)}")
        super().__init__(weight, spec)
        del self.packed
        self.register_buffer("codes", weight.codes())

    def unpack(self):
        scheme = self.spec.scheme
        return qbackends.QuantWeight.from_codes(scheme, self.codes, self.scales, self.zeros)

    def matmul(self, x):
        scheme, width = self.spec.scheme, self.spec.in_features
        group = torch.arange(width) // (scheme.group_size or width)
        if scheme.codebook:
            steps = torch.tensor(scheme.levels)[self.codes.long()]
        else:
            zeros = 2 ** (scheme.bits - 1) if scheme.symmetric else self.zeros[:, group]
            steps = self.codes.float() - zeros
        return (self.gain * x.float() @ (steps * self.scales[:, group]).T).to(x.dtype)

    @classmethod
    def describe(cls):
        return "written against version 1"


@qbackends.hookimpl
def qbackends_quant_linears():
    return [ReleasedLinear]
