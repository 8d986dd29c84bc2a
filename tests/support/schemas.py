"""A JSON schema for the tests of structured output."""

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "size": {"type": "integer", "minimum": -3, "maximum": 70},
        "tags": {"type": "array", "items": {"enum": ["灯", "ab", None]}, "maxItems": 3},
    },
    "required": ["name", "size"],
    "additionalProperties": False,
}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def chain(depth):
    """Each definition refers to the next. llguidance follows them by recursion, which can overflow its stack."""
    links = {f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{depth}": {"type": "integer"}}}
