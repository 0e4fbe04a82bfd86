"""JSON Schemas in the forms that servers accept for constrained output."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from asyncstop._schemas import MARK, resolve
from asyncstop._wire.api import Json
from asyncstop.answers import JSON
from asyncstop.turns import ANY_OBJECT

_LIMITS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "above {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
    "minLength": "length at least {}",
    "maxLength": "length at most {}",
    "minItems": "length at least {}",
    "maxItems": "length at most {}",
    "uniqueItems": "no duplicates",
}
"""Keywords that Anthropic refuses, with their wording. OpenAI's strict mode refuses the last."""


def response_format(annotation: Any) -> Json:
    """The `response_format` for a pydantic model, or any other type that `JSON` takes.

    Raises:
        TypeError: JSON cannot be decoded to this type.
    """
    schema = _with_object_root(JSON(annotation).schema)
    objects = [each for each in subschemas(schema) if each.get("type") == "object"]
    # OpenAI enforces a schema only in strict mode, which has no free-form or optional fields.
    strict = schema.get("type") == "object" and all(
        "properties" in each and not each.get("additionalProperties") for each in objects
    )
    for each in subschemas(schema):
        each.pop(MARK, None)
        if strict:
            _make_strict(each, schema)
    name = re.sub(r"[^\w-]", "_", getattr(annotation, "__name__", "answer"), flags=re.ASCII)[:64]
    return {
        "type": "json_schema",
        "json_schema": {"name": name, "schema": schema, "strict": strict},
    }


def requested_schema(form: object) -> Mapping[str, Any] | Literal[False]:
    """The schema of the JSON that a `response_format` asks for; False if it asks for text."""
    match form:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} if schema:
            return schema
        case {"type": "json_schema" | "json_object"}:
            return ANY_OBJECT
    return False


def for_anthropic(schema: Json) -> Json:
    """A copy of `schema` with closed objects, and with its limits moved into descriptions."""
    schema = copy.deepcopy(schema)
    for each in subschemas(schema):
        each.pop(MARK, None)
        if "properties" in each:
            each.setdefault("additionalProperties", False)
        _replace_keywords(each, _LIMITS)
    return schema


def subschemas(schema: Any) -> Iterator[Json]:
    """`schema` and every schema inside it. Each may be changed before its children are visited."""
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


def _make_strict(schema: Json, document: Json) -> None:
    for name in ("default", "discriminator"):
        schema.pop(name, None)
    if "$ref" in schema and len(schema) > 1:
        # Strict mode allows nothing beside a reference, and a description must not be lost.
        reference = {"$ref": schema.pop("$ref")}
        target = resolve(reference["$ref"], document)
        has_references = any("$ref" in each for each in subschemas(target))
        schema |= ({"anyOf": [reference]} if has_references else copy.deepcopy(target)) | schema
    if schema.get("type") == "object":
        schema |= {"additionalProperties": False, "required": list(schema["properties"])}
    _replace_keywords(schema, ["uniqueItems"])


def _replace_keywords(schema: Json, limits: Collection[str]) -> None:
    """Write ``oneOf`` as ``anyOf``, and move `limits` into the description."""
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        schema.pop("discriminator", None)
    given = {name: schema.pop(name) for name in limits if name in schema}
    if words := [_LIMITS[name].format(v) for name, v in given.items() if v is not False]:
        schema["description"] = f"{schema.get('description', '')} ({', '.join(words)})".lstrip()


def _with_object_root(schema: Json) -> Json:
    """`schema` with a reference at its root written out, as servers require."""
    if not (reference := schema.pop("$ref", None)):
        return schema
    definitions, name = schema.pop("$defs"), reference.rpartition("/")[2]
    root = dict(definitions[name])
    if not any(each.get("$ref") == reference for each in subschemas([*definitions.values()])):
        del definitions[name]
    return root | ({"$defs": definitions} if definitions else {})
