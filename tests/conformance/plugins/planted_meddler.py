"""A plugin that changes a setting of torch's as it is imported."""

import torch
from planted_base import Right

import qbackends

torch.set_float32_matmul_precision("medium")


class Meddler(Right):
    name = "meddler"


@qbackends.hookimpl
def qbackends_quant_linears():
    return [Meddler]
