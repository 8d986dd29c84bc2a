"""Tools, chat templates that show them, and a way to put words in the tiny model's mouth."""

import contextlib
from dataclasses import replace

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from manylora.frontend.requests import Generation

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 5},
            "unit": {"$ref": "#/$defs/unit"},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "at": {"$ref": "#/$defs/place"},
        },
        "required": ["city", "days"],
        "additionalProperties": False,
        "$defs": {
            "unit": {"enum": ["C", "F"]},
            "place": {"type": "object", "properties": {"x": {"type": "boolean"}}, "additionalProperties": False},
        },
    },
}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "now"})]
QUESTION = [{"role": "user", "content": "a"}]
TEMPLATE = (
    "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[answer]{% if enable_thinking is false %}<think></think>"
    "{% elif enable_thinking %}<think>\n{% endif %}{% endif %}"
)
OWN = {  # a response template that no named parser reads
    "start_anchor": "[answer]",
    "fields": {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {
            "open_pattern": r"<call name=(?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<end>"},
    },
}
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "<|python_tag|>", "<other>"]


def make_tool_tokenizer(folder, markers=(), *, special=True, **settings):
    """A token per byte, end-of-text, and then these markers as added tokens."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE, **settings)
    wrapped.add_tokens(
        [AddedToken(each, special=special, normalized=False) for each in markers], special_tokens=special
    )
    wrapped.save_pretrained(folder)
    return folder


@contextlib.contextmanager
def saying(monkeypatch, *texts):
    """Inside, the answers are these texts in turn, whatever the model would say."""
    message, left = Generation.message, list(texts)

    def scripted(self):
        tokens = self.tokenizer.encode(left.pop(0) + "<end>", add_special_tokens=False)
        return replace(message(self), forced=dict(enumerate(tokens, len(self.prompt))))

    with monkeypatch.context() as patch:
        patch.setattr(Generation, "message", scripted)
        yield
