"""Prints the public surface as JSON: names, members, parameters, commands and flags.

It is one flat dict. A call's value has its `parameters`, and any other value is compared whole.
"""

import importlib
import inspect
import json
import pkgutil
import runpy
import typing
from unittest import mock

import typer

import replayhub.integrations

_PROTOCOLS = {"__len__", "__bool__", "__iter__", "__next__", "__getitem__", "__contains__"}
_PROTOCOLS |= {"__enter__", "__exit__"}
# Calls return these, and their constructors are not public.
_RETURNED = {"Batch", "Batches", "Buffer", "Writer"}
_RETURNED |= {"BufferInfo", "Published", "Snapshot", "Summary", "UpdateResult"}
REQUIRED, UNSTATED = "<required>", "<unstated>"


def parameters(call):
    """Each one's name, kind and default. Typed `**options` also count as what they name."""
    found = []
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            if typing.get_origin(parameter.annotation) is typing.Unpack:
                (options,) = typing.get_args(parameter.annotation)
                found += [[key, "KEYWORD_ONLY", UNSTATED] for key in options.__annotations__]
            default = UNSTATED
        elif parameter.default is parameter.empty:
            default = REQUIRED
        elif type(parameter.default).__module__.startswith("replayhub"):
            # A private marker for an argument that was left out.
            default = UNSTATED
        else:
            default = repr(parameter.default)
        found.append([name, parameter.kind.name, default])
    return {"parameters": found}


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("replayhub")]
    declared = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(cls, Exception):
        yield "code", cls.code
        declared.discard("code")
    elif cls.__name__ not in _RETURNED:
        yield "__init__", parameters(cls)
    for name in declared:
        member = getattr(cls, name, None)
        if name in _PROTOCOLS:
            yield name, "defined"
        elif not name.startswith("_"):
            yield name, parameters(member) if inspect.isroutine(member) else "attribute"
    for base in cls.__mro__[1:]:
        if not base.__module__.startswith("replayhub") or base.__name__ in replayhub.__all__:
            yield f"<subclass of {base.__name__}>", True


def names():
    integrations = pkgutil.iter_modules(replayhub.integrations.__path__)
    public = [f"integrations.{m.name}" for m in integrations if not m.name.startswith("_")]
    for path in ("replayhub", *(f"replayhub.{name}" for name in ("datasets", *public))):
        module = importlib.import_module(path)
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                yield from ((f"{path}.{name}.{key}", entry) for key, entry in _members(value))
            else:
                yield f"{path}.{name}", parameters(value) if callable(value) else "attribute"


def _flags(name, command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield name, [argument.required for argument in arguments]
    for option in command.params:
        for flag in () if option in arguments else (*option.opts, *option.secondary_opts):
            kind = {key: getattr(option, key) for key in ("required", "is_flag", "multiple")}
            yield f"{name} {flag}", {**kind, "default": repr(option.default)}
            if option.envvar:
                yield f"{name} {flag} from {option.envvar}", True


def commands():
    # The application is caught as the program starts it, since its module is private.
    with mock.patch.object(typer.Typer, "__call__", autospec=True, side_effect=SystemExit) as start:
        try:
            runpy.run_module("replayhub_server", run_name="__main__")
        except SystemExit:
            group = typer.main.get_command(start.call_args.args[0])
    context = group.context_class(group)
    yield from _flags("replayhub", group)
    for name in group.list_commands(context):
        yield from _flags(f"replayhub {name}", group.get_command(context, name))


def as_json():
    return json.dumps(dict([*names(), *commands()]))


if __name__ == "__main__":
    print(as_json())
