"""What a quantization method is, and the calibration statistics that it may be given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from ..errors import UsageError
from ..scheme import Scheme
from ..weight import QuantWeight


class Method(ABC):
    """A way to choose the codes and scales of one layer. It sees and changes no other layer.

    Attributes:
        name: identifies the method in messages, and in the key of a resumable calibration.
        features: the scheme features that it knows. It is never given a scheme with any other.
        needs_data: whether it takes calibration statistics. A method that does not may be given
            a matrix a few rows at a time, so it must treat each row on its own.
    """

    name: str
    features: frozenset[str] = frozenset()
    needs_data: bool = False

    @abstractmethod
    def quantize(
        self, weight: Tensor, scheme: Scheme, statistics: Statistics | None = None
    ) -> QuantWeight:
        """Quantize a finite float [out, in] matrix."""

    def check(self, scheme: Scheme, what: str = "this weight") -> None:
        """Raise UsageError, naming ``what``, if ``scheme`` has a feature that this method lacks."""
        if reason := scheme.unsupported(self.features):
            raise UsageError(
                f"Cannot quantize {what} by {self.name}: {reason}. Choose another scheme."
            )


@dataclass(frozen=True)
class Statistics:
    """Sums over the calibration tokens that reach a layer.

    X [tokens, in] is the layer's input once the layers before it are quantized, and F is its input
    in the float model. The drift E [tokens, out] is the float output less the one that X gives.

    Attributes:
        gram: XᵀX [in, in].
        cross: for each half of the tokens, (F - X)ᵀX [2, in, in] if ``shareable``, and otherwise
            EᵀX [2, out, in]. It is None for a layer that must not correct the drift.
        shareable: nothing here depends on the weight, so layers with the same input can share it.
        is_tied: the weight is an embedding table too.
    """

    tokens: int
    gram: Tensor
    cross: Tensor | None = None
    shareable: bool = True
    is_tied: bool = False

    def drift(self, weight: Tensor, rows: slice) -> Tensor:
        """EᵀX [2, rows, in] for some rows of the layer's ``weight``."""
        assert self.cross is not None
        return weight[rows].float() @ self.cross if self.shareable else self.cross[:, rows]
