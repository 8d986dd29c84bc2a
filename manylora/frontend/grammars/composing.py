"""Makes llguidance's grammar for a constraint: thinking, and then an answer or tool calls."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llguidance import LLMatcher, grammar_from

from manylora.errors import ManyLoraError, show
from manylora.frontend.grammars.schemas import SchemaTypes
from manylora.protocol.grammars import CallSyntax, Constraint

# Free white space lets a model pad for ever. The last two options would let a schema ask to be half obeyed.
_OPTIONS: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
_TERMINALS = r"""
TEXT: /(?s:.*)/
SPACE: /[ \n]{1,4}/
VALUE: TEXT & ~/(?s:.*)<\/(parameter|function)>(?s:.*)/
"""
_END_TAG = r'"\n</parameter>\n"'
_MOST_PART_CHARACTERS = 16 << 20  # each of an XML call's values has its own copy of the schema's definitions
_ANYTHING: Mapping[str, Any] = {}  # what the schema `true` stands for
_DESCRIPTIVE = {"type", "title", "description", "default", "examples", "deprecated", "$comment"}


def grammar_of(kind: str, text: str) -> str:
    """The grammar of one schema, regex, list of choices, or grammar in Lark or GBNF. Raises ValueError."""
    grammar = (
        LLMatcher.grammar_from_json_schema(text, overrides=_OPTIONS) if kind == "json" else grammar_from(kind, text)
    )
    return str(grammar)


def parts_of(constraint: Constraint) -> Iterator[tuple[str, str, str]]:
    """The parts that the caller wrote, each as its name for an error, its kind, and its text."""
    if constraint.answer:
        yield constraint.field, *constraint.answer
    for name, schema in constraint.tools:
        yield f"the schema of tool {show(name)}", "json", schema


def compose(constraint: Constraint, special_tokens: Callable[[], Mapping[str, int]]) -> str:
    """`special_tokens` gives those that llguidance matches by id, and never as text. A plain schema needs none."""
    if constraint.answer and not (constraint.tools or constraint.thinking or constraint.has_channels):
        return grammar_of(*constraint.answer)
    return _Composer(constraint, special_tokens()).grammar()


def _text_pattern(schema: Mapping[str, Any], refusal: Callable[[str], ManyLoraError]) -> str:
    """A terminal for a text in XML, with the tag that ends it."""
    if listed := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        texts = (each if isinstance(each, str) else json.dumps(each) for each in listed)
        return f"({' | '.join(map(json.dumps, texts))}) {_END_TAG}"
    if others := schema.keys() - {"minLength", "maxLength", "nullable", *_DESCRIPTIVE}:
        raise refusal(f"a text has {show(min(others))}")
    if not schema.keys() & {"minLength", "maxLength"}:
        return f"VALUE {_END_TAG}"
    lengths = f"{int(schema.get('minLength', 0))},{int(schema['maxLength']) if 'maxLength' in schema else ''}"
    return f"(VALUE & /(?s:.{{{lengths}}})/) {_END_TAG}"


class _Composer:
    def __init__(self, constraint: Constraint, special_tokens: Mapping[str, int]) -> None:
        self._constraint = constraint
        self._special = special_tokens
        self._rules: list[str] = []
        self._part_characters = 0
        self._parts: list[dict[str, Any]] = []

    def grammar(self) -> str:
        start = self._messages() if self._constraint.has_channels else self._answer()
        lark = "\n".join([f"start: {start}", *self._rules, _TERMINALS])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def _messages(self) -> str:
        """gpt-oss's analysis, a preamble where text is free, and then its final message or one call."""
        constraint, literal, choices = self._constraint, self._literal, []
        may_talk = not (constraint.answer or constraint.must_call)
        kind = self._rule(f'" json" | " "? {literal("<|constrain|>")} " "? "json"') + "?"
        message, commentary = literal("<|message|>"), literal("<|channel|>commentary")
        if not constraint.must_call:
            body = self._part(*constraint.answer) if constraint.answer else "TEXT"
            choices.append(f"{literal('<|channel|>final')} {kind} {message} {body}")
        for name, schema in constraint.tools:
            recipient = literal(f" to=functions.{name}")
            header = f"({recipient} {commentary} | {commentary} {recipient}) {kind} {message}"
            choices.append(f"{header} {self._part('json', schema)}")
        free = f"{message} {self._until('<|end|>')} {literal('<|start|>assistant')}"
        preamble = f"({commentary} {free})?" if may_talk else ""
        return f"({literal('<|channel|>analysis')} {free})? {preamble} ({' | '.join(choices)})"

    def _answer(self) -> str:
        constraint, syntax, choices = self._constraint, self._constraint.syntax, []
        may_talk = not (constraint.answer or constraint.must_call)
        if constraint.answer and not constraint.must_call:
            choices.append(self._part(*constraint.answer))
        if syntax:
            trigger = self._until(syntax.trigger) if may_talk and syntax.trigger else self._literal(syntax.trigger)
            if not syntax.trigger and "<|python_tag|>" in self._special:
                trigger = self._literal("<|python_tag|>") + "?"
            choices.append(f"{trigger} {self._calls(syntax)}")
            if may_talk:
                choices.append("TEXT" if syntax.trigger else r"/\s*[^{\s](?s:.*)/")
        start = f"({' | '.join(choices)})"
        if constraint.thinking:
            opening, closing = self._literal(constraint.thinking[0]), self._until(constraint.thinking[1])
            space = "" if may_talk and syntax and syntax.trigger else "SPACE?"  # which free text takes anyway
            if constraint.is_thinking:  # an opening marker that is text is part of the thinking
                start = f"{opening + '?' if constraint.thinking[0] in self._special else ''} {closing} {space} {start}"
            else:
                start = f"({opening} {closing} {space})? {start}"
        return start

    def _calls(self, syntax: CallSyntax) -> str:
        """All that follows the trigger."""
        each = []
        for name, schema in self._constraint.tools:
            arguments = self._tags(name, json.loads(schema)) if syntax.is_xml else self._part("json", schema)
            each.append(f"{self._literal(name + syntax.arguments)} {arguments}")
        call = self._rule(f"{self._literal(syntax.name)} ({' | '.join(each)}) {self._literal(syntax.end)}")
        more = f"({self._literal(syntax.separator)} {call})*" if self._constraint.is_parallel else ""
        return f"{self._literal(syntax.first)} {call} {more} {self._literal(syntax.last)}"

    def _tags(self, tool: str, schema: dict[str, Any]) -> str:
        """Arguments as XML tags, in the schema's order. A text is written as it is, and other values as JSON."""
        if "properties" not in schema and not schema.keys() - _DESCRIPTIVE:
            return self._terminal(rf"/<parameter=[^>\n]+>\n/ VALUE {_END_TAG}") + "*"
        properties, required = schema.get("properties", {}), schema.get("required") or []
        definitions: dict[str, Any] = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        known = {"properties", "required", "additionalProperties", "$schema", *definitions, *_DESCRIPTIVE}
        types_of, rules = SchemaTypes(schema), dict[int, str]()  # by the id of a part, since many may refer to one

        def refusal(cause: str) -> ManyLoraError:
            return ManyLoraError(f"the schema of tool {show(tool)} cannot be honoured in XML: {cause}")

        if others := [*(schema.keys() - known), *(set(required) - properties.keys())]:
            raise refusal(f"it has {show(others[0])}")

        def value(given: Any) -> str:
            given = _ANYTHING if given is True else given
            if not isinstance(own := types_of.resolved(given), Mapping) or own is schema:
                raise refusal(f"it has {show(given)}")
            if "string" not in types_of(own):
                if (key := id(own if given.keys() == {"$ref"} else given)) not in rules:
                    rules[key] = f"{self._part('json', json.dumps({**given, **definitions}))} {_END_TAG}"
                return rules[key]
            if own is not given and (beside := given.keys() - {"$ref", *_DESCRIPTIVE}):
                raise refusal(f"a text has {show(min(beside))} beside $ref")
            if id(own) not in rules:
                is_union = "anyOf" in own and not own.keys() - {"anyOf", *_DESCRIPTIVE}
                body = " | ".join(map(value, own["anyOf"])) if is_union else self._terminal(_text_pattern(own, refusal))
                rules[id(own)] = self._rule(body)
            return rules[id(own)]

        tags = (
            (self._literal(f"<parameter={key}>\n"), value(each), key in required) for key, each in properties.items()
        )
        return " ".join(f"({opening} {rest}){'' if is_required else '?'}" for opening, rest, is_required in tags)

    def _part(self, kind: str, text: str) -> str:
        self._part_characters += len(text)
        if self._part_characters > _MOST_PART_CHARACTERS:
            raise ValueError("their schemas have too many parameters and definitions")
        grammar = grammar_of(kind, text)  # which is Lark itself, or JSON
        (inner,) = json.loads(grammar).get("grammars", ()) if grammar.startswith("{") else [{"lark_grammar": grammar}]
        self._parts.append(inner | {"name": f"part{len(self._parts)}"})
        return f"@{self._parts[-1]['name']}"

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attributes}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        self._rules.append(f"{(name := f'WORD{len(self._rules)}')}: {body}")
        return name

    def _literal(self, text: str) -> str:
        found = sorted((token for token in self._special if token and token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return " ".join(f"<[{self._special[each]}]>" if each in found else json.dumps(each) for each in pieces if each)

    def _until(self, text: str) -> str:
        """Free text that ends with this one, whether that is spelled out or has special tokens."""
        spelled = self._rule(f"TEXT {json.dumps(text)}", "[lazy]")
        return f"({spelled} | TEXT {literal})" if "<[" in (literal := self._literal(text)) else spelled
