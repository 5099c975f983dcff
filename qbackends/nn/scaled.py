"""The activation of an AWQ model whose next layer took on the channels' scales."""

from torch import Tensor, nn


class Scaled(nn.Module):
    """An activation whose output is divided by one scale a channel."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)
        self.train(act.training)

    def forward(self, input: Tensor) -> Tensor:
        return self.act(input) / self.scales  # type: ignore[no-any-return]
