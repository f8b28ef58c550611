"""`help()` and `inspect.getsource` are enough to learn each public name."""

import ast
import builtins
import importlib
import inspect
import pkgutil
import pydoc
import re
import textwrap
import typing

import gymnasium.error
import pytest

import replayhub.integrations
from docstrings import NOT_STATED, arguments, choices, entries, section, stated_default

# Users get the other classes' objects from calls, so their constructors are not public.
CONSTRUCTED = (replayhub.AsyncClient, replayhub.Client, replayhub.Field, replayhub.Hindsight)
INTEGRATIONS = [
    f"integrations.{module.name}"
    for module in pkgutil.iter_modules(replayhub.integrations.__path__)
    if not module.name.startswith("_")
]
MODULES = {"": replayhub} | {
    f"{name}.": importlib.import_module(f"replayhub.{name}") for name in ("datasets", *INTEGRATIONS)
}
NO_ERRORS = ("Batch.keys", "Batch.values", "Batch.items")


def public_surface():
    """Each name, its definition, and whether it is a property."""
    for prefix, module in MODULES.items():
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield prefix + name, value, False
            for key, member in vars(value).items() if inspect.isclass(value) else ():
                # Without its own docstring, an adapter's constructor would show its base class's.
                adapter = key == "__init__" and prefix.startswith("integrations.")
                function = member.fget if isinstance(member, property) else member
                if inspect.isfunction(function) and (adapter or not key.startswith("_")):
                    yield f"{prefix}{name}.{key}", function, function is not member


SURFACE = {name: value for name, value, _ in public_surface()}
CLASSES = [name for name, value in SURFACE.items() if inspect.isclass(value)]
FUNCTIONS = [
    name for name, _, is_property in public_surface() if name not in CLASSES and not is_property
]
CALLS = [*FUNCTIONS, *(cls.__name__ for cls in CONSTRUCTED)]


def parameters(call):
    """Each argument's and each option's annotation and default."""
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD and call.__module__.count(".integrations."):
            # An adapter passes its options on, and explains them in one entry.
            yield f"**{name}", parameter.annotation, parameter.default
        elif parameter.kind is parameter.VAR_KEYWORD and re.search(
            r"^Mixture\.|\.copy_to$", call.__qualname__
        ):
            # A mixture's and a copy's are those of a buffer, to which they refer.
            yield f"**{name}", None, parameter.default
        elif parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(parameter.annotation)
            yield from ((key, hint, None) for key, hint in options.__annotations__.items())
        elif name != "self":
            yield name, parameter.annotation, parameter.default


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return set(typing.get_args(annotation))
    return {name for part in typing.get_args(annotation) for name in literals(part)}


def test_the_walk_finds_every_kind_of_name():
    assert {"local", "Batch", "SchemaError", "Buffer.sample", "Client.url"} <= SURFACE.keys()
    assert {
        "datasets.Summary",
        "integrations.ray.launch",
        "integrations.gymnasium.Record.__init__",
        "integrations.sb3.RemoteReplayBuffer.full",
    } <= SURFACE.keys()


@pytest.mark.parametrize("module", MODULES.values(), ids=lambda module: module.__name__)
def test_each_module_has_a_docstring_that_stands_alone(module):
    assert module.__doc__
    assert not re.search(r"docs/|\.md\b", module.__doc__)


@pytest.mark.parametrize("name", SURFACE)
def test_the_source_is_found_and_has_a_docstring_that_stands_alone(name):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(SURFACE[name]))).body
    if name.startswith("Async") and "." in name:
        # It takes its docstring from its blocking twin.
        assert SURFACE[name].__doc__
    else:
        assert definition.name == name.rpartition(".")[2]
        assert ast.get_docstring(definition)
    assert not re.search(r"docs/|\.md\b", pydoc.render_doc(SURFACE[name]))


@pytest.mark.parametrize("name", CALLS)
def test_each_argument_is_explained_with_its_default_and_its_choices(name):
    explained, taken = arguments(SURFACE[name]), list(parameters(SURFACE[name]))
    assert explained.keys() == {key for key, _, _ in taken}
    for key, annotation, default in taken:
        text = explained[key]
        if typing.get_origin(annotation) is typing.Unpack:
            (options,) = typing.get_args(annotation)
            assert all(f"`{option}`" in text for option in options.__annotations__)
        assert all(f'`"{choice}"`' in text for choice in literals(annotation)), key
        assert not choices(text) or choices(text).keys() == literals(annotation), key
        # `configure` has no defaults: an option that is left out keeps its value.
        if default is not inspect.Parameter.empty and not name.endswith("Buffer.configure"):
            assert re.search(r"Defaults to|By default", text), key
            if isinstance(default, int | float | str | tuple):
                assert stated_default(text) == default, key


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_is_explained(name):
    returns = inspect.signature(SURFACE[name]).return_annotation is not None
    assert bool(section(inspect.getdoc(SURFACE[name]), "Returns")) == returns


@pytest.mark.parametrize("name", CALLS)
def test_errors_are_listed_by_names_that_can_be_caught(name):
    listed = entries(inspect.getdoc(SURFACE[name]), "Raises")
    assert listed or name in NO_ERRORS
    for error in listed:
        homes = vars(gymnasium.error) | vars(builtins) | vars(replayhub)
        assert issubclass(homes[error], Exception)


@pytest.mark.parametrize("name", CLASSES)
def test_each_attribute_is_explained(name):
    cls = SURFACE[name]
    declared = {*inspect.get_annotations(cls), *getattr(cls, "__slots__", ())}
    explained = entries(inspect.getdoc(cls), "Attributes") | arguments(cls)
    assert {key for key in declared if not key.startswith("_")} <= explained.keys()


def test_sample_and_batches_explain_their_common_options_alike():
    sample, batches = arguments(replayhub.Buffer.sample), arguments(replayhub.Buffer.batches)
    assert {key for key in sample if sample[key] != batches[key]} == {"n", "beta", "timeout"}
    defaults = {key: stated_default(text) for key, text in sample.items()}
    stated = {key: value for key, value in defaults.items() if value is not NOT_STATED}
    request = replayhub.protocol.messages.Sample(1)
    assert stated == {key: getattr(request, key) for key in stated} != {}
