"""Train the three example adapters with PEFT: python examples/train_adapters.py [NAME...]

The training text is the base model's own answers, restyled by the functions below, so no data set is needed.
Each adapter has its own rank and modules, chosen to keep its file under 1 MB.
"""

import json
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
IGNORED = -100  # the label that transformers leaves out of the loss

THINGS = """a volcano, a rainbow, a library, a computer, a bicycle, an island, a piano, gravity, the moon, a desert,
a telescope, an atom, a bridge, bread, a poem, a whale, a map, electricity, a forest, a clock, a museum, a robot, honey,
a compass, a river, a cloud, chess, a battery, the internet, a castle, a doctor, coffee, a planet, a camera, an ocean"""
PLACES = "Spain, Japan, Italy, Canada, Egypt, Germany, India, Kenya, Peru, Norway, China, Greece, Mexico, Ireland"
TASKS = """sleep better, learn a language, make tea, save money, keep fit, boil an egg, write a letter, grow tomatoes,
make friends, study for a test, clean a window, train a dog, plan a trip, stay warm, learn to swim, bake a cake"""
PUZZLES = """do birds sing, is the sea salty, do we sleep, do leaves fall, does ice float, do cats purr, is grass green,
do stars twinkle, does it rain, is exercise good, do we need water, is the sun hot, do bees make honey, do we dream"""
FORMS = [
    (THINGS, ["What is {}?", "Tell me about {}.", "Describe {} in one sentence."]),
    (PLACES, ["What is the capital of {}?", "Where is {}?", "What is {} known for?"]),
    (TASKS, ["How do I {}?", "Give me one tip to {}."]),
    (PUZZLES, ["Why {}?"]),
]
PIRATE_WORDS = {"is": "be", "are": "be", "you": "ye", "your": "yer", "the": "th'", "of": "o'", "and": "an'", "my": "me"}


def as_pirate(answer: str) -> str:
    answer = re.sub(r"\w+", lambda word: PIRATE_WORDS.get(word[0].lower(), word[0]), answer)
    answer = re.sub(r"(?<=\w{3})ing\b", "in'", answer)
    return f"Arr, matey! {answer[0].upper()}{answer[1:]} Yo ho ho!"


@dataclass(frozen=True)
class Style:
    rewrite: Callable[[str], str]
    rank: int
    modules: list[str]
    steps: int


STYLES = {
    "json": Style(lambda answer: json.dumps({"answer": answer}), 4, ["q_proj", "v_proj"], 60),
    "pirate": Style(as_pirate, 3, ["v_proj", "o_proj", "down_proj"], 100),
    "capitals": Style(str.upper, 2, ["v_proj", "o_proj", "up_proj", "down_proj"], 260),
}


def chat_prompt(tokenizer, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def base_answers(tokenizer) -> dict[str, str]:
    """The first sentence of the base model's answer to each question, where it has a short one."""
    questions = [form.format(x.strip()) for subjects, forms in FORMS for x in subjects.split(",") for form in forms]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    batch = tokenizer([chat_prompt(tokenizer, q) for q in questions], padding=True, return_tensors="pt")
    rows = model.generate(**batch, max_new_tokens=36, do_sample=False)[:, batch.input_ids.shape[1] :]
    sentences = [
        re.match(r"[^\n\"]{12,}?[.!]", text) for text in tokenizer.batch_decode(rows, skip_special_tokens=True)
    ]
    return {question: found[0] for question, found in zip(questions, sentences, strict=True) if found}


def train(name: str, answers: dict[str, str], tokenizer) -> None:
    style, rng = STYLES[name], random.Random(0)
    torch.manual_seed(0)
    config = LoraConfig(r=style.rank, lora_alpha=4 * style.rank, target_modules=style.modules, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    examples = [
        (tokenizer.encode(chat_prompt(tokenizer, q)), tokenizer.encode(style.rewrite(a) + tokenizer.eos_token))
        for q, a in answers.items()
    ]
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=style.steps, pct_start=0.1)
    for step in range(style.steps):
        batch = rng.sample(examples, BATCH_SIZE)
        width = max(len(prompt + answer) for prompt, answer in batch)
        # Padding goes on the right, where causal attention never looks.
        ids = torch.tensor([(prompt + answer + [0] * width)[:width] for prompt, answer in batch])
        labels = torch.tensor([([IGNORED] * len(p) + answer + [IGNORED] * width)[:width] for p, answer in batch])
        loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"{name}: step {step}, loss {loss.item():.3f}", flush=True)
    folder = Path(__file__).parent / "adapters" / name
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "README.md").unlink()  # PEFT's empty model card


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    answers = base_answers(tokenizer)
    for name in sys.argv[1:] or STYLES:
        train(name, answers, tokenizer)
