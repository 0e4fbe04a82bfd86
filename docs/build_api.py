"""Write api.md from the docstrings: ``python docs/build_api.py``, with every extra installed."""

import ast
import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

MODULES = [
    "asyncstop",
    "asyncstop.driver",
    "asyncstop.results",
    "asyncstop.events",
    "asyncstop.sources",
    "asyncstop.rules",
    "asyncstop.presets",
    "asyncstop.answers",
    "asyncstop.backends",
    "asyncstop.cosq",
    "asyncstop.turns",
    "asyncstop.records",
    "asyncstop.strategies",
    "asyncstop.experiments",
    "asyncstop.integrations.pydantic_ai",
    "asyncstop.integrations.langchain",
    "asyncstop.integrations.agents",
    "asyncstop.integrations.otel",
    "asyncstop.integrations.transformers",
    "asyncstop.gateway",
    "asyncstop.testing",
]
TARGET = Path(__file__).with_name("api.md")


def prose(docstring):
    """A Google-style docstring as Markdown."""
    text = (docstring or "").replace("``", "`")
    text = re.sub(r"\n {8,}", " ", text)
    text = re.sub(r"(?m)^ {4}([*\w.]+): ", r"- `\1`: ", text)
    text = re.sub(r"(?m)^(Args|Attributes|Raises|Returns|Yields):$", r"*\1*\n", text)
    return re.sub(r"(?m)^ {4}", "", text)


def parameters(function):
    """Its parameters as they are written, less `self` and the annotations."""
    arguments = function.args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return re.sub(r"^(self|cls)(, )?", "", ast.unparse(arguments))


def signature(name, function):
    if any("property" in ast.unparse(decorator) for decorator in function.decorator_list):
        return name
    prefix = "async " if isinstance(function, ast.AsyncFunctionDef) else ""
    return f"{prefix}{name}({parameters(function)})"


def entry(name, thing):
    tree = ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]
    if not inspect.isclass(thing):
        return [f"### {name}", f"`{signature(name, tree)}`", prose(inspect.getdoc(thing))]
    methods = {node.name: node for node in tree.body if hasattr(node, "args")}
    fields = [
        node.target.id + (f"={ast.unparse(node.value)}" if node.value else "")
        for node in tree.body
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
    ]
    parts = [f"### {name}"]
    if issubclass(thing, enum.Enum):
        parts.append(", ".join(f"`{member.value}`" for member in thing))
    elif "__init__" in methods:
        parts.append(f"`{signature(name, methods['__init__'])}`")
    elif fields:
        written = re.sub(r"=[\w.]*field\(.*?\)(?=,|$)", "=...", ", ".join(fields))
        parts.append(f"`{name}({written})`")
    parts.append(prose(ast.get_docstring(tree)))
    for method, node in methods.items():
        if not method.startswith("_") and (docstring := ast.get_docstring(node)):
            parts.append(f"**`{signature('.' + method, node)}`** {prose(docstring)}")
    return parts


def build():
    parts = ["# API reference", "Built from the docstrings by `python docs/build_api.py`."]
    seen = set()
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", prose(module.__doc__.split("\n\n")[0])]
        for name in module.__all__:
            thing = getattr(module, name)
            if (inspect.isclass(thing) or inspect.isfunction(thing)) and thing not in seen:
                seen.add(thing)
                parts += entry(name, thing)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    TARGET.write_text(build(), encoding="utf-8")
