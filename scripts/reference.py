"""Builds the API reference from the docstrings, with pdoc: `make reference`.

It fails if pdoc warns, or if a page lacks a public name, shows a private one, has a broken link or
loads anything from the network.
"""

import html
import importlib
import inspect
import pathlib
import pkgutil
import posixpath
import re
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import pdoc.doc
import pdoc.render

import replayhub.integrations

FOLDER = pathlib.Path(__file__).resolve().parents[1] / "build/reference"

# What a newcomer looks for first. The other names follow, and the errors come last.
_FIRST = ["Client", "local", "Buffer", "Writer", "Batches", "Batch", "load", "save"]
# With these, the asynchronous calls take their docstrings from the blocking ones.
_COPYING_DOCS = ("@documented_as(", "@with_arguments_of(")
_PRIVATE_NAME = re.compile(r"\breplayhub(?:\.\w+)*?\.(?:_[a-zA-Z]|protocol\b)[\w.]*")
_ARRAY = re.compile(r"numpy\.ndarray\[(?:tuple\[[^]]*\]|[\w.]+), numpy\.dtype\[([\w.]+)\]\]")
# pdoc needs our own prefix to make a link.
_LONG_PREFIX = re.compile(r"(?<![\w.])(?!replayhub\.|torch\.|numpy\.)(?:[a-z_]\w*\.)+(?=\w)")
_REMOTE_FILE = re.compile(
    r"""(?:src=|<link[^>]*href=|url\(|@import )["']?((?:https?:)?//[^"')]+)"""
)


def module_names() -> list[str]:
    found = pkgutil.iter_modules(replayhub.integrations.__path__)
    integrations = [f"integrations.{m.name}" for m in found if not m.name.startswith("_")]
    return ["replayhub", *(f"replayhub.{n}" for n in ("datasets", "integrations", *integrations))]


def _page(module: str) -> str:
    return module.replace(".", "/") + ".html"


def _is_public(doc: pdoc.doc.Doc[Any]) -> bool:
    owner, _, name = doc.qualname.rpartition(".")
    if not owner:
        # A module, or a name in its `__all__`.
        return True
    if isinstance(doc, pdoc.doc.Variable):
        # pdoc also finds whatever a constructor assigns to `self`.
        declared = doc.docstring or doc.annotation_str or doc.default_value_str
        return bool(declared) and not name.startswith("_")
    if name == "__init__":
        # Users do not build a class whose arguments are explained nowhere.
        cls = getattr(sys.modules[doc.modulename], owner)
        return "Args:" in f"{cls.__doc__}{doc.obj.__doc__}"
    return bool(doc.obj.__doc__) if name.startswith("__") else not name.startswith("_")


class _Text(str):
    """A part of a signature that is shown without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _readable(annotation: Any) -> Any:
    """A type by its short name. A private type is left out, and the docstring describes it."""
    if annotation is inspect.Parameter.empty:
        return annotation
    text = _ARRAY.sub(r"NDArray[\1]", inspect.formatannotation(annotation))
    for path in _PRIVATE_NAME.findall(text):
        name = path.rpartition(".")[2]
        # The package that would export it.
        package = re.split(r"\._|\.protocol\b", path)[0]
        if name not in getattr(sys.modules[package], "__all__", ()):
            return inspect.Parameter.empty
        text = text.replace(path, f"{package}.{name}")
    return _Text(_LONG_PREFIX.sub("", text))


def _readable_parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    # A private marker stands for an argument that was left out.
    private = _PRIVATE_NAME.match(type(parameter.default).__module__)
    default = _Text("...") if private else parameter.default
    return parameter.replace(annotation=_readable(parameter.annotation), default=default)


def _rank(doc: pdoc.doc.Doc[Any]) -> int:
    if doc.name in _FIRST:
        return _FIRST.index(doc.name)
    return len(_FIRST) + (inspect.isclass(doc.obj) and issubclass(doc.obj, Exception))


def _tidy(doc: pdoc.doc.Doc[Any]) -> None:
    if isinstance(doc, pdoc.doc.Namespace):
        # pdoc would link to a member of another library's base class, which no page shows.
        doc.members = {member.name: member for member in doc.own_members}
        for member in filter(_is_public, doc.own_members):
            _tidy(member)
    if isinstance(doc, pdoc.doc.Class | pdoc.doc.Function):
        doc.decorators = [text for text in doc.decorators if not text.startswith(_COPYING_DOCS)]
    if isinstance(doc, pdoc.doc.Module):
        doc.own_members.sort(key=_rank)
        doc.members = {member.name: member for member in doc.own_members}
    elif isinstance(doc, pdoc.doc.Class):
        # Nor does any page show a private base class.
        doc.inherited_members = {
            base: members
            for base, members in doc.inherited_members.items()
            if not base[1].startswith("_")
        }
        doc.bases = [
            ("replayhub", name, name)
            if _PRIVATE_NAME.match(module)
            else (module, name, text.partition("[")[0].removeprefix("builtins."))
            for module, name, text in doc.bases
            if not name.startswith("_")
        ]
    elif isinstance(doc, pdoc.doc.Variable):
        doc.annotation = _readable(doc.annotation)
        vars(doc).pop("annotation_str", None)
    elif isinstance(doc, pdoc.doc.Function):
        doc.signature = doc.signature.replace(
            parameters=list(map(_readable_parameter, doc.signature.parameters.values())),
            return_annotation=_readable(doc.signature.return_annotation),
        )


def render(names: list[str]) -> dict[str, str]:
    """The text of each file, by its path in the reference."""
    pdoc.render.configure(docformat="google", show_source=False)
    # This replaces a macro of pdoc's template, for which any text means yes.
    pdoc.render.env.globals["is_public"] = lambda doc: "yes" if _is_public(doc) else ""
    for name in replayhub.__all__:
        # Some are imported on first use, and pdoc sees only those that are there.
        getattr(replayhub, name)
    modules = {name: pdoc.doc.Module.from_name(name) for name in names}
    for name, module in modules.items():
        module.submodules = [modules[n] for n in names if n.rpartition(".")[0] == name]
        _tidy(module)
    files = {_page(name): pdoc.render.html_module(m, modules) for name, m in modules.items()}
    files["index.html"] = pdoc.render.html_index(modules)
    files["search.js"] = pdoc.render.search_index(modules)
    return files


def _public_names(module: str) -> Iterator[str]:
    """Found without pdoc, so that its omissions show."""
    namespace = importlib.import_module(module)
    for name in getattr(namespace, "__all__", ()):
        yield name
        if inspect.isclass(cls := getattr(namespace, name)):
            members = [*vars(cls), *inspect.get_annotations(cls)]
            yield from (f"{name}.{member}" for member in members if not member.startswith("_"))


def problems(files: Mapping[str, str], names: list[str]) -> Iterator[str]:
    anchors = {path: set(re.findall(r' id="([^"]+)"', text)) for path, text in files.items()}
    for module in names:
        missing = set(_public_names(module)) - anchors[_page(module)]
        yield from (f"{module}.{name} is missing" for name in sorted(missing))
    for path, text in files.items():
        shown = html.unescape(re.sub(r"<[^>]*>", "", text))
        yield from (f"{path} shows {name}" for name in sorted({*_PRIVATE_NAME.findall(shown)}))
        yield from (f"{path} loads {url}" for url in _REMOTE_FILE.findall(text))
        for page, anchor in re.findall(r'href="([\w./]*)(?:#([\w.]+))?"', text):
            target = posixpath.normpath(posixpath.join(path, "..", page)) if page else path
            if target not in files or (anchor and anchor not in anchors[target]):
                yield f"{path} has a broken link to {target}#{anchor}"


def main() -> None:
    names = module_names()
    # First, because what other libraries warn of as they load is no fault of the reference.
    for name in names:
        importlib.import_module(name)
    with warnings.catch_warnings(record=True, action="always") as warned:
        files = render(names)
    shutil.rmtree(FOLDER, ignore_errors=True)
    for path, text in files.items():
        (FOLDER / path).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / path).write_text(text, "utf-8")
    if found := [*(str(warning.message) for warning in warned), *problems(files, names)]:
        sys.exit("\n  ".join(["The API reference has faults:", *found]))
    print(f"The API reference is in {FOLDER / 'index.html'}")


if __name__ == "__main__":
    main()
