"""Training: gradients through a layer, and LoRA on a model."""

import copy
from typing import Any

import pytest
import torch
from torch import Tensor

from ..bench import Bench, gradient_is_right
from ..catalog import check
from ..subject import Subject, require
from ..tiny import models


@check("training")
def test_gradients(subject: Subject) -> None:
    """The input's gradient is dy times W, also when the result is edited in place."""
    for spec in subject.some(subject.families(limit=4, dtypes=True), 2):
        bench = Bench(subject, spec)
        layer, dy = bench.linear(), bench.normal(5, width=spec.out_features)
        subject.case(f"{spec}, backward")
        x = bench.input(5).requires_grad_()
        with torch.enable_grad():
            y = layer(x)
            layer(bench.input(5, seed=1).requires_grad_())
            bench.compare(y, x)
            y.mul_(2).backward(dy / 2)
        gradient_is_right(bench, x.grad, dy)


@check("training")
def test_lora(subject: Subject) -> None:
    """Stock PEFT, with gradient checkpointing: the adapters' gradients are the twin's."""
    subject.doing("importing peft", 4)
    try:
        import peft
    except ImportError:
        pytest.skip("it needs peft: pip install peft")

    def gradients(model: Any, ids: Tensor) -> Tensor:
        torch.manual_seed(0)
        targets = ["q_proj", "down_proj"]
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        wrapped = peft.get_peft_model(model, config).train()
        with torch.enable_grad():
            wrapped(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        grads = [p.grad for p in wrapped.parameters() if p.requires_grad]
        require(all(grad is not None for grad in grads), "an adapter got no gradient")
        return torch.cat([grad.flatten() for grad in grads])

    for tiny in models(subject, turn=1):
        ids = tiny.ids(2, subject.pick(12, 4))
        subject.case(f"{tiny.name}, a LoRA step", 2)
        wanted = gradients(copy.deepcopy(tiny.twin), ids)
        tiny.close(gradients(tiny.model, ids), wanted, "adapters' gradients")
