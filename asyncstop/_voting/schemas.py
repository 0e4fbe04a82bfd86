"""The fields that a turn's tools and output can have, according to their JSON Schemas."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

Json: TypeAlias = Mapping[str, Any]


class Schema:
    """A JSON Schema, read leniently. Fields are named by path, which passes through lists."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._found: dict[tuple[str, ...], list[Json]] = {(): self._expand([root])}

    @property
    def names(self) -> list[str]:
        """Its fields at the top level."""
        return [name for node in self._found[()] for name in _properties(node)]

    def may_have(self, path: Sequence[str]) -> bool:
        """Whether it declares this field, or leaves an object on the way to it open."""
        before = (node for depth in range(len(path)) for node in self._at(path[:depth]))
        return bool(self._at(path)) or any(map(_is_open, before))

    def restricts(self, path: Sequence[str]) -> bool:
        """Whether this field's strings have a fixed set of values, or a fixed form."""
        keywords = ("enum", "const", "pattern", "format")
        return any(keyword in node for node in self._at(path) for keyword in keywords)

    def is_default(self, path: Sequence[str], value: object) -> bool:
        """Whether leaving this field out would mean `value`."""
        defaults = [node["default"] for node in self._at(path) if "default" in node]
        return any(type(each) is type(value) and each == value for each in defaults)

    def _at(self, path: Sequence[str]) -> list[Json]:
        nodes = self._found[()]
        for depth, name in enumerate(path, 1):
            if nodes and (known := tuple(path[:depth])) not in self._found:
                self._found[known] = self._expand(_properties(node).get(name) for node in nodes)
            nodes = nodes and self._found[known]
        return nodes

    def _expand(self, nodes: Iterable[object]) -> list[Json]:
        """These schemas, with their references, their alternatives and their lists' items."""
        found: dict[int, Json] = {}
        unseen = list(nodes)
        while unseen:
            node = unseen.pop()
            if isinstance(node, list):
                unseen += node
            elif isinstance(node, Mapping) and id(node) not in found:
                found[id(node)] = node
                unseen += map(node.get, ("anyOf", "oneOf", "allOf", "items", "prefixItems"))
                unseen.append(self._target(node.get("$ref")))
        return list(found.values())

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        node = self._root
        for name in reference.split("/")[1:]:
            node = node.get(name) if isinstance(node, Mapping) else None
        return node


def tool_schemas(tools: Iterable[object]) -> dict[str, Schema]:
    """Each tool's parameters by its name, from OpenAI's two formats or Anthropic's."""
    schemas = {}
    for tool in tools:
        spec = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if isinstance(spec, Mapping) and isinstance(name := spec.get("name"), str):
            schemas[name] = Schema(spec.get("parameters") or spec.get("input_schema"))
    return schemas


def _properties(node: Json) -> Json:
    properties = node.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _is_open(node: Json) -> bool:
    is_bare = node.get("type") == "object" and "properties" not in node
    return node.get("additionalProperties", is_bare) is not False
