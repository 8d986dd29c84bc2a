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
