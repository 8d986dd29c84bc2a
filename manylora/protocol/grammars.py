"""What the front end and the grammar process say to each other. The front end sends these in batches."""

from manylora.protocol.wire import record


@record()
class Vocabulary:
    """Sent before the first grammar that uses it."""

    id: int
    tokenizer: str  # the tokenizers library's JSON
    size: int
    end_tokens: tuple[int, ...]


@record()
class Start:
    """Sent before a request's first Advance."""

    request: int
    vocabulary: int
    schema: str
    texts: dict[int, tuple[int, ...]]  # by sequence: its tokens so far, if an earlier process has crashed


@record()
class Advance:
    """Moves a request's sequences along its grammar. The reply is a mask for each move, or the text of an error."""

    request: int
    moves: tuple[tuple[int, int, int], ...]  # as in NeedMasks. A sequence that has never moved is at the start
    may_defer: bool  # while its schema is still being compiled, the reply is None, and it is sent again


@record()
class Forget:
    """Frees a request's state, or a vocabulary. The two draw their ids from one counter."""

    id: int
