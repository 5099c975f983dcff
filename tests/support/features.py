"""A scheme from a later release: it has a feature that nothing here knows."""

from qbackends import Scheme


class WithOffsets(Scheme):
    features = frozenset({"float-offsets"})


NEW = WithOffsets(4, 32, False)
