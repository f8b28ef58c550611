"""Reads Google-style docstrings, for the tests that compare them with the code."""

import ast
import inspect
import re

NOT_STATED = object()


def section(docstring, title):
    """The indented lines under `title:`, or an empty string."""
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)*)", docstring + "\n", re.MULTILINE)
    return found[1] if found else ""


def entries(docstring, title):
    """The text of each `name: text` of a section, on one line."""
    parts = re.split(r"^    ([\w*]+): ", section(docstring, title), flags=re.MULTILINE)[1:]
    return {name: " ".join(t.split()) for name, t in zip(parts[::2], parts[1::2], strict=True)}


def arguments(call):
    return entries(inspect.getdoc(call), "Args")


def choices(text):
    """What an entry says about each string in its bulleted list."""
    parts = re.split(r' - `"(\w+)"`: ', text)[1:]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def stated_default(text):
    if (found := re.search(r"Defaults to `([^`]+)`", text)) is None:
        return NOT_STATED
    return float("inf") if found[1] == "math.inf" else ast.literal_eval(found[1])
