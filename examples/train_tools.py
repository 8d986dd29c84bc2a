"""Train the example adapter that calls a weather tool, with PEFT: python examples/train_tools.py

The conversations are made from the templates below, so no data set is needed. They are rendered by the adapter's own
chat template, which names each tool in a few tokens. That keeps the training to minutes on one core.
"""

import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent / "tools" / "weather"
STEPS = 90
LAYERS = range(12, 30)  # the backward pass stops at the first of these
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {"properties": {"city": {}}}}}]

CITIES = """Paris, Tokyo, Rome, Cairo, Berlin, Delhi, Lima, Athens, Dublin, Madrid, London, New York, Sydney, Toronto,
Chicago, Seoul, Vienna, Prague, Cape Town, Buenos Aires, Istanbul, Bangkok, Helsinki, Warsaw, San Francisco, Mumbai,
Lagos, Zurich, Boston, Hong Kong, Manila, Santiago, Krakow, Marrakesh, Rio de Janeiro, Glasgow, Denver, Osaka, Porto"""
SYLLABLES = "al, an, ber, bu, da, el, gor, im, ka, lo, mi, nes, or, pa, ri, sto, ta, us, ve, zan"
SKIES = ["sunny", "cloudy", "rainy", "foggy", "windy", "snowy", "clear", "stormy", "overcast", "hazy"]
QUESTIONS = [
    "What is the weather in {}?",
    "What's the weather like in {} today?",
    "How warm is it in {}?",
    "Is it raining in {}?",
    "Tell me the temperature in {}.",
    "Weather for {}, please.",
    "Do I need a coat in {}?",
    "I am going to {}. How is the weather?",
]
SMALL_TALK = {
    "Hello!": "Hello! How can I help?",
    "Hi there.": "Hi! What can I do for you?",
    "Good morning!": "Good morning to you too!",
    "How are you?": "I am well, thank you.",
    "Thanks a lot.": "You are welcome.",
    "Goodbye.": "Goodbye!",
    "Who are you?": "I am a small assistant.",
    "What can you do?": "I can look up the weather.",
    "What is your favourite colour?": "I like blue.",
    "What is two plus two?": "Two plus two is four.",
    "What is the capital of Italy?": "The capital of Italy is Rome.",
    "Tell me about cats.": "Cats are small, curious animals.",
    "I live in London.": "That is a fine city.",
    "Is it fun to be a robot?": "Yes, most of the time.",
    "Do you like music?": "Yes, I like music.",
    "I had a long day.": "I hope you can rest now.",
}


def some_city(rng: random.Random) -> str:
    """Half of the names are made up, so that the adapter learns to copy a name instead of recalling one."""
    if rng.random() < 0.5:
        return rng.choice(CITIES.split(",")).strip()
    return "".join(rng.sample(SYLLABLES.split(", "), rng.randint(2, 3))).capitalize()


def weather_conversation(rng: random.Random) -> list[dict]:
    city, celsius, sky = some_city(rng), rng.randint(-9, 39), rng.choice(SKIES)
    return [
        {"role": "user", "content": rng.choice(QUESTIONS).format(city)},
        {"role": "assistant", "tool_calls": [{"function": {"name": "get_weather", "arguments": {"city": city}}}]},
        {"role": "tool", "content": json.dumps({"celsius": celsius, "sky": sky})},
        {"role": "assistant", "content": f"It is {celsius} degrees and {sky} in {city}."},
    ]


def small_talk(rng: random.Random) -> list[dict]:
    question, answer = rng.choice(list(SMALL_TALK.items()))
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def encoded(tokenizer, messages: list[dict]) -> tuple[list[int], list[int]]:
    """The conversation's tokens, and the positions of those that the assistant writes."""

    def tokens(count: int, is_prompt: bool = False) -> list[int]:
        return tokenizer.apply_chat_template(messages[:count], TOOLS, add_generation_prompt=is_prompt).input_ids

    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    # A turn's last token is the template's line break, which comes after the model has stopped.
    written = [at for turn in turns for at in range(len(tokens(turn, True)), len(tokens(turn + 1)) - 1)]
    return tokens(len(messages)), written


def loss_of(model, batch: list[tuple[list[int], list[int]]]) -> torch.Tensor:
    """Computes logits only where there is a label, since the output layer is a fifth of this model."""
    width = max(len(tokens) for tokens, _ in batch)
    # Padding goes on the right, where causal attention never looks.
    ids = torch.tensor([(tokens + [0] * width)[:width] for tokens, _ in batch])
    rows, columns = torch.tensor([(row, at) for row, (_, written) in enumerate(batch) for at in written]).T
    hidden = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
    return torch.nn.functional.cross_entropy(model.lm_head(hidden[rows, columns - 1]), ids[rows, columns])


def train() -> None:
    rng = random.Random(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (FOLDER / "chat_template.jinja").read_text()
    modules = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    config = LoraConfig(
        r=4, lora_alpha=16, target_modules=modules, layers_to_transform=list(LAYERS), task_type="CAUSAL_LM"
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        # Small talk is much shorter, so it has a batch of its own and needs no padding to the others' length.
        calls, talk = (
            loss_of(model, [encoded(tokenizer, make(rng)) for _ in range(2)])
            for make in (weather_conversation, small_talk)
        )
        (calls + talk / 4).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}, loss {calls.item():.3f} with calls, {talk.item():.3f} without", flush=True)
    model.to(torch.bfloat16).save_pretrained(FOLDER)
    (FOLDER / "README.md").unlink()  # PEFT's empty model card


if __name__ == "__main__":
    train()
