"""A request's schema, regex, choices or grammar as a Constraint, within the limits on its size."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from manylora.errors import ManyLoraError
from manylora.frontend import limits
from manylora.params import SamplingParams
from manylora.protocol.grammars import Constraint

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def constraint_of(params: SamplingParams) -> Constraint | None:
    if params.structured_outputs:
        ((kind, value),) = params.structured_outputs.items()
        field = f"structured_outputs.{kind}"
    elif params.response_format and (kind := params.response_format["type"]) != "text":
        field, value = "response_format", params.response_format.get(kind, {}).get("schema")
    else:
        return None
    if kind.startswith("json"):
        schema = {"type": "object"} if kind == "json_object" else value
        return Constraint(field=field, answer=("json", schema_json(schema, f"the schema in {field}")))
    text = as_json(value, field)  # which also refuses half a character
    return Constraint(field=field, answer=(kind, text if kind == "choice" else value))


def as_json(value: object, what: str) -> str:
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ManyLoraError(f"{what} is not JSON: {error}") from None
    limits.SCHEMA_CHARACTERS.check(len(text), what)
    return text


def schema_json(schema: Mapping[str, Any], what: str) -> str:
    # x-guidance holds llguidance's own options, which are ours to choose.
    own = {key: value for key, value in schema.items() if key != "x-guidance"}
    check_depth(text := as_json(own, what), what)
    return text


class SchemaTypes:
    """Gives the types that a part of a schema allows. Each part is looked at once, however many refer to it."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._known: dict[tuple[int, bool], list[str]] = {}

    def resolved(self, schema: Any) -> Any:
        """What this part refers to, or else itself. None if that does not exist."""
        for _ in range(16):  # which ends a cycle
            if isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str):
                schema = _resolve(self._root, reference)
        return schema

    def __call__(self, schema: Any, *, is_inner: bool = False) -> list[str]:
        """A part that does not say is a text."""
        if not isinstance(own := self.resolved(schema), Mapping):
            return ["string"]
        if (key := (id(own), is_inner)) not in self._known:
            named, listed = own.get("type"), own.get("enum", [own["const"]] if "const" in own else None)
            types = [named] if isinstance(named, str) else list(map(str, named)) if isinstance(named, list) else []
            if not types and isinstance(listed, list):
                types = [_TYPES.get(type(each), "null") for each in listed]
            for union in () if is_inner else ("anyOf", "oneOf", "allOf"):
                for each in own[union] if isinstance(own.get(union), list) else ():
                    types += self(each, is_inner=True)
            implied = "object" if "properties" in own else "array" if "items" in own else "string"
            valid = [each for each in dict.fromkeys(types) if each in (*_TYPES.values(), "null")]
            self._known[key] = valid or [implied]
        return self._known[key]


def check_depth(schema: str, what: str) -> None:
    """Follows each reference once, as llguidance does. Unusual ones are not followed, and at worst crash it."""
    if schema.count('"$ref"') <= limits.SCHEMA_DEPTH.most:
        return
    root, seen, deepest = json.loads(schema), set[int](), 0
    path = [_references(root, seen)]
    while path:
        if (reference := next(path[-1], None)) is None:
            path.pop()
        elif id(target := _resolve(root, reference)) not in seen:
            deepest = max(deepest, len(path))
            path.append(_references(target, seen))
    limits.SCHEMA_DEPTH.check(deepest, what)


def _references(schema: object, seen: set[int]) -> Iterator[str]:
    """The references in a schema, outside its definitions and the parts that have been seen."""
    nodes = [schema]
    while nodes:
        if id(node := nodes.pop()) in seen or not isinstance(node, dict | list):
            continue
        seen.add(id(node))
        if isinstance(node, list):
            nodes += reversed(node)
            continue
        nodes += [each for key, each in reversed(node.items()) if key not in ("$defs", "definitions")]
        if isinstance(reference := node.get("$ref"), str):
            yield reference


def _resolve(root: object, reference: str) -> object:
    node = root
    for part in unquote(reference).split("/")[1:]:
        node = node.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
