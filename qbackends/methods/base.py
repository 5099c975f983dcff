"""What a quantization method is, and the statistics that it may be given."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ..scheme import Scheme
from ..weight import QuantWeight
from . import hessian
from .hessian import Hessian


class Method:
    """A way to choose the codes and scales of one layer. It sees and changes no other layer.

    One instance serves every call from every thread, so it keeps nothing between calls.

    Attributes:
        name: what users pass as ``method=``, in either case.
        features: the ``Scheme.features`` that it knows. It is never given a scheme with any other.
        needs_data: whether it takes calibration data. A method that does not may be given a
            matrix a few rows at a time, so it must treat each row on its own.
    """

    name: str
    features: frozenset[str] = frozenset()
    needs_data: bool = False

    def decline(self, scheme: Scheme) -> str | None:
        """Why it cannot make ``scheme``, with the remedy; None to accept."""
        return None

    def quantize(
        self, weight: Tensor, scheme: Scheme, statistics: Statistics | None
    ) -> QuantWeight:
        """Quantize a finite float [out, in] matrix, on its device and without writing to it.

        Without ``needs_data``, it gets statistics only under a size, and then only their ``costs``.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement quantize.")


@dataclass(frozen=True)
class Statistics:
    """What is known of a layer's inputs X [tokens, in], once the layers before it are quantized.

    Other layers may share its tensors, so never write to them.

    Attributes:
        costs: [in], in proportion to the harm that a squared error in each column does.
        gram: XᵀX [in, in] in float32. It may be singular, or zero.
    """

    costs: Tensor
    gram: Tensor | None = None
    tokens: int = 0
    # F is the layer's input in the float model, and E [tokens, out] the float output less the one
    # that X gives. For each half of the tokens, this is (F - X)ᵀX [2, in, in], which layers with
    # the same input can share, or else EᵀX [2, out, in]. None: the layer must not correct E.
    _cross: Tensor | None = None
    _is_shareable: bool = True
    _is_tied: bool = False

    def hessian(self, group_size: int | None = None) -> Hessian:
        """``gram``, damped and factored, in an order that keeps groups of this size together."""
        assert self.gram is not None, "only a method with needs_data is given a Gram matrix"
        damping = hessian.TIED_DAMPING if self._is_tied else hessian.DAMPING
        return hessian.factor(self.gram, self.tokens, damping, group_size)

    def corrected(self, weight: Tensor, rows: slice, factored: Hessian) -> Tensor:
        """Some rows of ``weight`` in float32, adjusted to cancel the errors of earlier layers."""
        values = weight[rows].float()
        if self._cross is None:
            return values
        drift = values @ self._cross if self._is_shareable else self._cross[:, rows]
        return values + hessian.regress(factored, drift)
