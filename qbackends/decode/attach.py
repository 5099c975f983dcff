"""The two places where a decoder joins a model: its body's ``forward``, and ``generate``.

Pickles name ``Decoding``, ``Generate`` and ``Holder``, so they must stay where they are.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from functools import cache, wraps
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import registry
from ..integrations import decoding as hf
from ..integrations.pytorch import is_plain
from ..nn.derived import Derived
from ..nn.linear import Linear
from .families import FAMILIES, family_of
from .guard import Declined, check_untouched, is_original

if TYPE_CHECKING:
    from .interface import DecoderSpec
    from .session import Session

_HOLDER = "_qbackends_decoder"


def attach(model: nn.Module) -> None:
    """Attach to each language model in ``model`` that a decoder may serve, and leave any other."""
    for module in list(model.modules()):
        if isinstance(vars(module).get("generate"), Generate):
            del module.generate
        # A body that is given alone still belongs to its model, and follows its own changes.
        if isinstance(module, Decoding) and "_origin" in vars(type(module)) and module is not model:
            module.__class__ = module._origin[1]  # type: ignore[assignment]
            vars(module).pop(_HOLDER, None)
    for module in list(model.modules()):
        if os.environ.get("QBACKENDS_FUSE") != "0" and _obstacle(module) is None:
            from .session import Holder  # it imports transformers

            name = type(module).__name__
            body = getattr(module, FAMILIES[name].body)
            body.__class__ = Decoding.combined_with(type(body))
            vars(body)[_HOLDER] = Holder(name, module.get_output_embeddings())  # type: ignore[operator]
            vars(module).setdefault("generate", Generate(module))


def _obstacle(model: nn.Module) -> str | None:
    """Why no decoder is attached to a model, whatever its hooks and settings."""
    if (family := family_of(type(model))) is None:
        return f"no decoder knows {type(model).__name__}"
    if (missing := hf.missing()) is not None:
        return missing
    body = getattr(model, family.body)
    if type(body).__module__ != type(model).__module__ or isinstance(body, Decoding):
        return f"its body is a {type(body).__name__}, which is not the family's own"
    backends = {layer.backend for layer in body.modules() if isinstance(layer, Linear)}
    if not backends:
        return "none of its blocks is quantized"
    if not any(kind.automatic for n, kind in registry.discover().decoders.items() if n in backends):
        return f"no decoder serves layers on {', '.join(sorted(backends))}"
    return None


def describe_path(model: nn.Module) -> str | None:
    """Which code serves ``generate``, and why. None if ``model`` has no such method."""
    models = [m for m in model.modules() if hasattr(type(m), "generate") and hasattr(m, "config")]
    if not models:
        return None
    found = next((m for m in models if family_of(type(m))), models[0])
    family = family_of(type(found))
    body = None if family is None else getattr(found, family.body)
    if not isinstance(body, Decoding):
        reason = (
            _obstacle(found) or "QBACKENDS_FUSE was 0, or apply has not seen it on this backend"
        )
        return f"the model's own code, since {reason}"
    if not is_plain():
        return "the model's own code, while autocast or a torch mode is on"
    session = body.session(found)
    if session.obstacle is not None:
        return f"the model's own code, since {session.obstacle}"
    text = f"the {session.engine.decoder.name} decoder"
    if session.last_declined is not None:
        text += f". An earlier call was left to transformers, since {session.last_declined}"
    return text


def served_spec(model: nn.Module) -> DecoderSpec | None:
    """What a decoder has read of a language model, or None if no decoder serves it."""
    family = family_of(type(model))
    body = None if family is None else getattr(model, family.body)
    if not isinstance(body, Decoding) or (session := body.session(model)).obstacle is not None:
        return None
    return session.engine.decoder.spec


class Decoding(Derived):
    """Mixed into the class of a model's body, such as ``LlamaModel``."""

    def __init_subclass__(cls, **options: Any) -> None:
        if "_origin" in vars(cls):  # transformers finds a model's source through its class
            original = cls._origin[1]
            cls.__module__, cls.forward = original.__module__, _forward_for(original)
            if "__firstlineno__" in vars(original):
                cls.__firstlineno__ = original.__firstlineno__  # type: ignore[attr-defined]
        super().__init_subclass__(**options)

    def session(self, model: Any = None) -> Session:
        """The decoder for this body as it is now, with the head of ``model`` if that is given."""
        holder = vars(self)[_HOLDER]
        if model is not None:
            holder.head = model.get_output_embeddings()
        return holder.current(self, FAMILIES[holder.family_name])  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        holder = vars(self).get(_HOLDER)
        if holder and holder.session and not holder.session.is_current(self, holder.head):
            holder.session = None  # or it would keep the old weights alive
        return self


def _forward_for(original: Any) -> Any:
    @wraps(original.forward)
    def decode_or_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_plain() and len(args) < 2 and hf.has_cache(kwargs) and _HOLDER in vars(self):
            from .forward import forward

            holder = vars(self)[_HOLDER]
            try:
                if torch.is_grad_enabled():
                    raise Declined("gradients were on; use torch.no_grad()")
                arguments = dict(**dict(zip(["input_ids"], args, strict=False)), **kwargs)
                return forward(self.session(), self, FAMILIES[holder.family_name], arguments)
            except Declined as reason:
                if holder.session is not None:
                    holder.session.note(reason)
        return original.forward(self, *args, **kwargs)

    return decode_or_forward


class Generate:
    """A model's ``generate``, with our loop in place of transformers' where it can serve.

    transformers looks its loop up on the model's class, which has to stay exactly what it is. So
    this calls ``generate`` on a stand-in of a subclass, which shares the model's ``__dict__``. It
    holds that dictionary and not the model, and leaves it when the model is dropped, so that there
    is no reference cycle to keep the weights in memory.
    """

    def __init__(self, model: Any) -> None:
        self.kind: Any = type(model)
        self.fields = vars(model)
        self.model = weakref.ref(model, lambda _: self.fields.pop("generate", None))
        self.__doc__, self.__name__ = self.kind.generate.__doc__, "generate"

    @property
    def __self__(self) -> Any:
        model = self.model()
        return self._stand_in(self.kind) if model is None else model

    @property
    def __func__(self) -> Any:
        return self.kind.generate

    @property
    def __signature__(self) -> Any:
        return signature(self.kind.generate.__get__(self.__self__))

    def __reduce__(self) -> tuple[Any, ...]:
        return Generate, (self.__self__,)

    def _stand_in(self, kind: type) -> Any:
        model: Any = object.__new__(kind)
        object.__setattr__(model, "__dict__", self.fields)
        return model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, kind = self.__self__, self.kind
        is_watched = hf.has_hooks(model) or hf.has_global_hooks() or "forward" in self.fields
        # Other people's loops and wrappers get the model itself, not a stand-in.
        is_watched |= kwargs.get("custom_generate") is not None or not is_original(kind.generate)
        if type(model) is self.kind and not is_watched:
            model = self._stand_in(_with_loop(kind))
        return type(model).generate(model, *args, **kwargs)


@cache
def _with_loop(kind: Any) -> type:
    return hf.with_sample(kind, _sample)


def _sample(model: Any, call: hf.SampleCall) -> Any:
    """The result of our loop, or None to leave the call to transformers'."""
    from .loop import Loop

    family = FAMILIES[type(model).__name__]
    body = getattr(model, family.body)
    if not (isinstance(body, Decoding) and is_plain() and _HOLDER in vars(body)):
        return None
    session = body.session(model)
    try:
        check_untouched(model, "the model")
        check_untouched(body, family.body)
        for name in hf.LOOP_METHODS:
            if name in vars(model) or not is_original(getattr(type(model).__base__, name, _sample)):
                raise Declined(f"{name} has been patched")
        loop = Loop(session, model, family, call)
    except Declined as reason:
        session.note(Declined(f"{reason} (transformers' loop uses the decoder where it can)"))
        return None
    return loop.run()
