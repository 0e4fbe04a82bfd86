"""A Python type as the `response_format` that makes a server keep to it."""

import re
from collections.abc import Iterator
from typing import Any

from asyncstop._wire.api import Json
from asyncstop.answers import JSON


def response_format(annotation: Any) -> Json:
    """The `response_format` for a pydantic model, or any other type that `JSON` takes.

    Raises:
        TypeError: JSON cannot be decoded to this type.
    """
    schema = _with_object_root(JSON(annotation).schema)
    objects = [each for each in subschemas(schema) if each.get("type") == "object"]
    # OpenAI keeps to a schema only in strict mode, which has no free-form or optional fields.
    strict = schema.get("type") == "object" and all(
        "properties" in each and not each.get("additionalProperties") for each in objects
    )
    if strict:
        for each in subschemas(schema):
            _make_strict(each)
    name = re.sub(r"[^\w-]", "_", getattr(annotation, "__name__", "answer"), flags=re.ASCII)[:64]
    return {
        "type": "json_schema",
        "json_schema": {"name": name, "schema": schema, "strict": strict},
    }


def _make_strict(schema: Json) -> None:
    if schema.get("type") == "object":
        schema |= {"additionalProperties": False, "required": list(schema["properties"])}
    if "oneOf" in schema:
        schema["anyOf"] = schema.pop("oneOf")
    refused = schema.keys() - {"$ref"} if "$ref" in schema else {"default", "discriminator"}
    for name in refused:
        schema.pop(name, None)


def subschemas(schema: Any) -> Iterator[Json]:
    """`schema` and every schema inside it, but not the mappings that only name them."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for name in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(name), dict):
                yield from subschemas(list(named.values()))
        for name in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from subschemas(schema.get(name))


def _with_object_root(schema: Json) -> Json:
    """`schema` with a reference at its root written out, as servers want it."""
    if not (reference := schema.pop("$ref", None)):
        return schema
    definitions, name = schema.pop("$defs"), reference.rpartition("/")[2]
    root = dict(definitions[name])
    if not any(each.get("$ref") == reference for each in subschemas([*definitions.values()])):
        del definitions[name]
    return root | ({"$defs": definitions} if definitions else {})
