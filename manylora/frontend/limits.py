"""The table of limits on what one request may cost. docs/server.md shows the same table."""

from dataclasses import dataclass

from manylora.errors import ManyLoraError


@dataclass(frozen=True)
class Limit:
    what: str  # the things that are counted
    most: int
    advice: str = "so split it"

    def check(self, count: int, subject: str = "the request") -> None:
        if count > self.most:
            raise ManyLoraError(f"{subject} has {count} {self.what}; expected at most {self.most}, {self.advice}")


# For every caller
SCHEMA_CHARACTERS = Limit("characters", 1 << 20, "so shorten it")
SCHEMA_DEPTH = Limit("references within one another", 900, "so flatten it")  # llguidance recurses for each
TOOLS = Limit("tools", 1024, "so leave some out")
BAD_WORD_CHARACTERS = Limit("characters in bad_words", 1 << 16, "so leave some out")
GRAMMAR_SECONDS = 60  # for compiling one schema, or for one step of one request
GRAMMAR_BYTES = 8 << 30  # of the process that does that

# For a server's clients. Batch jobs and programs have the engine to themselves.
ANSWERS = Limit("answers", 16384)
PROMPT_TOKENS = Limit("tokens in its prompts", 1 << 24)  # a template may repeat one text in every prompt
NAMED_TOKENS = Limit("token ids in logit_bias, stop_token_ids and the like, over all its answers", 1 << 21)
SCHEMA_COPIES = Limit("characters of schemas, over all its answers", 1 << 28)
BEAM_CANDIDATES = Limit("continuations to compare in a step", 1 << 19, "so lower num_beams, or give fewer stops")
MIXED_ADAPTERS = Limit("adapters in its different mixes", 4096)
TOKENIZED_CHARACTERS = Limit("characters", 1 << 22)  # by /tokenize, which no context bounds
DETOKENIZED_TOKENS = Limit("tokens", 1 << 20)
TOP_LOGPROBS = 100
STOPS = 64  # each stop string is looked for at every step, while other requests wait
STOP_CHARACTERS = 256
