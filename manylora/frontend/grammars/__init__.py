"""Grammars for `response_format`. llguidance runs in a process of its own, since a schema can crash native code."""
