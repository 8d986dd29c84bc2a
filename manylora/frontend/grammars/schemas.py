"""A response format as the text of a JSON schema, within the limits on its size."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from manylora.errors import ManyLoraError
from manylora.frontend import limits

_SUBJECT = "the schema in response_format"


def schema_text(response_format: Mapping[str, Any]) -> str:
    is_schema = response_format["type"] == "json_schema"
    try:
        schema = dict(response_format["json_schema"]["schema"]) if is_schema else {"type": "object"}
        schema.pop("x-guidance", None)  # llguidance's own options, which are ours to choose
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ManyLoraError(f"{_SUBJECT} is not JSON: {error}") from None
    limits.SCHEMA_CHARACTERS.check(len(text), _SUBJECT)
    return text


def check_depth(schema: str) -> None:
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
    limits.SCHEMA_DEPTH.check(deepest, _SUBJECT)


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
