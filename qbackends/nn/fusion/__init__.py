"""Run the small operations between the linear layers as single steps of a backend.

While decoding, they and the Python round them take as long as the products do. A fused module keeps
its name, children, hooks and state, and its own code serves every call that torch must see.
"""

from .classes import Fused, fuse

__all__ = ["Fused", "fuse"]
