"""How callers ask for schemes: one for all layers, a function, or a mapping of name patterns."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from torch import nn

from ..errors import UsageError, describe, warn
from ..scheme import Scheme

SchemeRequest = (
    Scheme
    | str
    | Mapping[str, Scheme | str | None]
    | Callable[[str, nn.Module], Scheme | str | None]
    | None
)

_EXAMPLE = '{"*.down_proj": "int6", "*": "int4"}'
_MOST_PLAN_BYTES = 16 << 20


class Default(str):
    """A default argument that can be told from the same text, passed on purpose."""

    def __deepcopy__(self, memo: object) -> Default:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str]]:
        return str, (self[:],)  # so that no pickle names this class


DEFAULT_HEAD = Default("int8")
FLOAT = "float"


def matches(pattern: str, name: str) -> bool:
    """Whether the dotted parts of ``pattern``, as globs, match a run of whole parts of ``name``."""
    wanted, parts = pattern.split("."), name.split(".")
    return any(
        all(map(fnmatchcase, parts[start : start + len(wanted)], wanted))
        for start in range(len(parts) - len(wanted) + 1)
    )


def check(
    scheme: SchemeRequest, head: Scheme | str | None = None, embedding: Scheme | str | None = None
) -> None:
    """Raise UsageError for arguments that no model could take."""
    if isinstance(scheme, Mapping):
        for pattern, value in scheme.items():
            if not isinstance(pattern, str):
                raise UsageError(f"The key {pattern!r} is not a layer's name, as in {_EXAMPLE}.")
            try:
                if value not in (None, FLOAT):
                    Scheme.parse(value)
            except UsageError as error:
                raise UsageError(f"For {pattern!r}: {error}") from None
    elif callable(scheme):
        try:
            with suppress(ValueError):  # a built-in with no signature
                inspect.signature(scheme).bind("name", None)
        except TypeError:
            raise UsageError(
                "A scheme function takes a layer's name and the layer, as in "
                "`lambda name, layer: 'int4' if 'mlp' in name else 'int8'`."
            ) from None
    elif scheme is not None:
        Scheme.parse(scheme)
    for given in (head, None if embedding == FLOAT else embedding):
        if given is not None and not isinstance(given, Default):
            Scheme.parse(given)


class Rules:
    """A mapping of name patterns to schemes, in which the first pattern that matches wins."""

    def __init__(self, mapping: Mapping[str, Scheme | str | None]) -> None:
        self.schemes = {key: None if value == FLOAT else value for key, value in mapping.items()}
        self._places = {pattern: place for place, pattern in enumerate(mapping)}
        self._globs = [pattern for pattern in mapping if set(pattern) & set("*?[")]

    def _matching(self, name: str) -> list[str]:
        """A saved plan has a key for each of thousands of layers, so plain names are looked up."""
        parts = name.split(".")
        runs = (".".join(parts[a:b]) for b in range(len(parts) + 1) for a in range(b))
        plain = [run for run in runs if run in self._places]
        return plain + [pattern for pattern in self._globs if matches(pattern, name)]

    def find(self, names: Iterable[str], by_name: bool = False) -> str | None:
        """The first pattern that matches one of ``names``.

        With ``by_name``, its last part must match theirs, and be more than a ``*``.
        """
        found = [
            pattern
            for name in names
            for pattern in self._matching(name)
            for last in [pattern.rpartition(".")[2]]
            if not by_name or (last != "*" and fnmatchcase(name.rpartition(".")[2], last))
        ]
        return min(found, key=self._places.__getitem__, default=None)

    def warn_of_unused(self, names: Iterable[str]) -> None:
        used = {pattern for name in names for pattern in self._matching(name)}
        if unused := [pattern for pattern in self.schemes if pattern not in used]:
            more = f" and {len(unused) - 1} more" * (len(unused) > 1)
            warn(
                f"The scheme's key {unused[0]!r}{more} matched no module. Keys match whole dotted "
                "parts of a name, as in 'q_proj', 'layers.0' or '*_proj'.",
                stacklevel=4,
            )


def parse_scheme(word: str) -> str | Mapping[str, Scheme | str | None]:
    """Read a command's ``--scheme``: a name, or a mapping as JSON text or in a .json file."""
    is_file = word.lower().endswith(".json")
    if not (is_file or word.lstrip().startswith("{")):
        Scheme.parse(word)
        return word
    source = f"The plan '{word}'" if is_file else "--scheme"
    try:
        if is_file and Path(word).stat().st_size > _MOST_PLAN_BYTES:
            raise ValueError(f"it is larger than {_MOST_PLAN_BYTES >> 20} MiB")
        text = Path(word).read_bytes() if is_file else word
        mapping = json.loads(text, object_pairs_hook=_without_repeats)
        if not isinstance(mapping, dict) or not mapping:
            raise ValueError("it is not an object with names for keys")
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"{source} cannot be read ({describe(error)}). Give JSON such as {_EXAMPLE}."
        ) from None
    try:
        check(mapping)
    except UsageError as error:
        raise UsageError(f"{source} cannot be used. {error}") from None
    return mapping


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """JSON lets the last of two equal keys win, where a mapping of schemes lets the first."""
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {key!r} twice")
        found[key] = value
    return found


def parse_head(word: str, option: str = "head") -> Scheme | None:
    """Read a command's ``--head`` or ``--embedding``, which is a scheme or "float"."""
    if word.strip().lower() == FLOAT:
        return None
    try:
        return Scheme.parse(word)
    except UsageError as error:
        raise UsageError(f"{error} For a float {option}, pass --{option} float.") from None


def parse_embedding(word: str) -> Scheme | str:
    """Read a command's ``--embedding``. "float" is kept, since None would let a size choose."""
    return parse_head(word, "embedding") or FLOAT
