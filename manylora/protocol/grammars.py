"""What the front end and the grammar process say to each other. The front end sends these in batches."""

from dataclasses import field

from manylora.protocol.messages import Draft, Move
from manylora.protocol.wire import record


@record()
class Vocabulary:
    """Sent before the first grammar that uses it."""

    id: int
    tokenizer: str  # the tokenizers library's JSON
    size: int
    end_tokens: tuple[int, ...]


@record(kw_only=True)
class CallSyntax:
    """How tool calls are written: trigger, first, CALL, separator, CALL and so on, and last.

    A CALL is `name`, the tool's name, `arguments`, the arguments, and `end`.
    """

    trigger: str = ""  # without one, calls begin the answer with a brace
    first: str = ""
    name: str = ""
    arguments: str = ""
    end: str = ""
    separator: str = ""
    last: str = ""
    is_xml: bool = False  # the arguments are tags, and not a JSON object


@record(kw_only=True)
class Constraint:
    """What an answer must look like."""

    field: str  # of the request, for errors
    answer: tuple[str, str] | None = None  # json, regex, choice or grammar, and its text. None is free text
    tools: tuple[tuple[str, str], ...] = ()  # those that it may call instead: names, and schemas of the arguments
    syntax: CallSyntax | None = None
    must_call: bool = False
    is_parallel: bool = True
    thinking: tuple[str, str] | None = None  # the markers around free text that may come first
    is_thinking: bool = False  # the first of those markers has been passed
    has_channels: bool = False  # the answer is gpt-oss's messages, and `syntax` and `thinking` do not apply


@record()
class Start:
    """Sent before a request's first Advance."""

    request: int
    vocabulary: int
    constraint: Constraint
    tenant: str  # whose threads compile it
    texts: dict[int, tuple[int, ...]]  # by sequence: its tokens so far, if an earlier process has crashed


@record()
class Advance:
    """Moves a request's sequences along its grammar. The reply is a Masks, or the text of an error."""

    request: int
    moves: tuple[Move, ...]  # a sequence that has never moved is at the start
    may_defer: bool  # while its schema is still being compiled, the reply is None, and it is sent again
    drafts: dict[int, Draft] = field(default_factory=dict)  # by sequence


@record()
class Forget:
    """Frees a request's state, or a vocabulary. The two draw their ids from one counter."""

    id: int
