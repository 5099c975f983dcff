"""The activation in an AWQ model, where the next layer's weight was scaled by channel."""

from torch import Tensor, nn

from ..integrations import peft
from . import float_layers


class Scaled(nn.Module):
    """An activation whose output is divided by one scale a channel."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)
        self.train(act.training)

    def reader(self, parent: nn.Module) -> str | None:
        """The name of the plain layer in ``parent`` that takes this output, if there is one."""
        if any(map(peft.is_wrapper, parent.children())):
            return None
        found = [
            name
            for name, child in parent.named_children()
            if float_layers.is_linear(child)
            and float_layers.matrix(child).shape[1] == len(self.scales)
        ]
        return found[-1] if found else None

    def fold(self, layer: nn.Module, weight: Tensor) -> Tensor:
        """The float ``weight`` of ``layer`` with the scales folded in, so that this can go."""
        scales = self.scales.unsqueeze(1) if float_layers.is_transposed(layer) else self.scales
        return (weight.detach() / scales.float()).to(weight.dtype)

    def forward(self, input: Tensor) -> Tensor:
        return self.act(input) / self.scales  # type: ignore[no-any-return]
