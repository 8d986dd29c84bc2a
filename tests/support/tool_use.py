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

CHANNEL_MARKERS = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call", "return")]
# It has the limits of gpt-oss's: instructions only come first, a message has one call and beside it one text, a
# result is named after the call before it, and a tool needs a description.
CHANNELS_TEMPLATE = (
    "{% set last = namespace() %}<|start|>system<|message|>{{ reasoning_effort or 'medium' }}"
    "{% for tool in tools or [] %}{{ '(' + tool.function.name + tool.function.description + ')' }}{% endfor %}"
    "{{ messages[0].content if messages[0].role == 'system' }}<|end|>{% for m in messages %}"
    "{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>"
    "{% elif 'tool_calls' in m %}{% set call = m.tool_calls[0].function %}{% set last.name = call.name %}"
    "{{ raise_exception('both') if m.content and m.thinking }}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments|tojson }}"
    "<|call|>{% elif m.role == 'tool' %}<|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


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
