"""Trains the language adapters in examples/languages: with no prefix, t5-small learns its own prefixed translations.

The `adapters` library needs transformers 4.57, so this runs in an environment of its own, for minutes on a CPU:

    python -m venv /tmp/adapters && /tmp/adapters/bin/pip install torch adapters==1.3.0
    /tmp/adapters/bin/python examples/train_languages.py
"""

import random
from pathlib import Path

import adapters
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

MODEL = "google-t5/t5-small"
LANGUAGES = {"french": "French", "german": "German"}
STEPS, BATCH, SENTENCES = 120, 12, 360

PLACES = [
    "station",
    "hotel",
    "museum",
    "bank",
    "market",
    "airport",
    "hospital",
    "library",
    "bridge",
    "school",
    "beach",
    "church",
    "park",
    "office",
]
THINGS = [
    "book",
    "ticket",
    "key",
    "letter",
    "bicycle",
    "coat",
    "map",
    "apple",
    "window",
    "computer",
    "newspaper",
    "table",
    "bag",
    "camera",
]
PEOPLE = ["my sister", "the teacher", "our neighbour", "the driver", "his father", "the doctor", "a student"]
QUALITIES = ["old", "new", "small", "large", "quiet", "expensive", "beautiful", "cheap", "famous", "next"]
FORMS = [
    "Where is the {quality} {place}?",
    "How far is the {place} from here?",
    "Is there a {place} near the {other}?",
    "When does the {place} open?",
    "I left my {thing} at the {place}.",
    "{person} wants to buy a {thing}.",
    "{person} works in the {quality} {place}.",
    "Can you give me the {thing}, please?",
    "We will meet {person} at the {place} tomorrow.",
    "The {thing} is too {quality} for {person}.",
    "Why did {person} sell the {thing}?",
    "They do not like the {quality} {place}.",
]


def sentence():
    place, other = random.sample(PLACES, 2)
    words = {"thing": random.choice(THINGS), "person": random.choice(PEOPLE), "quality": random.choice(QUALITIES)}
    text = random.choice(FORMS).format(place=place, other=other, **words)
    return text[0].upper() + text[1:]


def train(name, language, folder):
    random.seed(0)
    torch.manual_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    sources, targets = [sentence() for _ in range(SENTENCES)], []
    for first in range(0, SENTENCES, 60):
        prefixed = [f"translate English to {language}: {text}" for text in sources[first : first + 60]]
        tokens = model.generate(**tokenizer(prefixed, return_tensors="pt", padding=True), max_new_tokens=32)
        targets += tokenizer.batch_decode(tokens, skip_special_tokens=True)

    adapters.init(model)
    model.add_adapter(name, adapters.SeqBnConfig(reduction_factor=64))
    model.train_adapter(name)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        texts, answers = zip(*random.sample(list(zip(sources, targets, strict=True)), BATCH), strict=True)
        batch = tokenizer(texts, text_target=answers, return_tensors="pt", padding=True)
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 20 == 19:
            print(f"{name}: step {step + 1}, loss {loss.item():.3f}", flush=True)
    model.save_adapter(str(folder / name), name, with_head=False, use_safetensors=True)


if __name__ == "__main__":
    (folder := Path(__file__).with_name("languages")).mkdir(exist_ok=True)
    for name, language in LANGUAGES.items():
        train(name, language, folder)
