"""The public names, arguments and flags, as plain data that one release can hand to the next."""

import inspect

import typer

import qbackends
from qbackends.cli import app


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def functions():
    """Each public function, constructor and method: its parameters' names, kinds and defaults.

    An attribute has no parameters, and an error has the names of its base classes.
    """
    found = {}
    for name in (*qbackends.__all__, "QuantConfig"):
        value = getattr(qbackends, name)
        if isinstance(value, type) and issubclass(value, Exception):
            found |= {f"{name} is {base.__name__}": [] for base in value.__mro__[1:]}
            continue
        found[name] = _parameters(value) if name != "hookimpl" else []
        for cls in value.__mro__ if isinstance(value, type) else ():
            own = vars(cls) if cls.__module__.startswith("qbackends") else ()
            for member in (member for member in own if not member.startswith("_")):
                attribute = getattr(value, member)
                found[f"{name}.{member}"] = _parameters(attribute) if callable(attribute) else []
    return found


def commands():
    """Each command's arguments and flags, with their defaults."""
    return {
        name: {
            flag: None if parameter.required else repr(parameter.default)
            for parameter in command.params
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        for name, command in typer.main.get_command(app).commands.items()
    }
