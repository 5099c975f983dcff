"""A right backend to plant faults in, and the list of the faulty ones."""

import torch

import qbackends

FAULTS = {}


def caught_by(*checks):
    def register(cls):
        cls.name = cls.__name__
        FAULTS[cls] = checks
        return cls

    return register


class Right(qbackends.QuantLinear):
    name = "right"
    priority = -1
    schemes = ("int8", "int4-g64")

    @classmethod
    def decline(cls, spec):
        return None if str(spec.scheme) in cls.schemes else f"use {' or '.join(cls.schemes)}"

    def dense(self):
        return self.unpack().dequantize()

    def product(self, x, weight=None):
        return (x.float() @ (self.dense() if weight is None else weight).T).to(x.dtype)

    def matmul(self, x):
        return self.product(x)


class Rounding(Right):
    """Right too: it rounds each row of its input to 8 bits, and says so."""

    name = "rounding"
    activation_bits = 8

    def rounded(self, x):
        step = x.float().abs().amax(1, keepdim=True) / 127
        return (x / torch.where(step > 0, step, 1)).round(), step

    def matmul(self, x):
        codes, step = self.rounded(x)
        return (codes @ self.dense().T * step).to(x.dtype)
