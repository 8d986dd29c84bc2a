"""Train the example adapter that copies a text and mends its spelling: python examples/train_spelling.py

The text is Python's own manual, with letters swapped in a few words. Most of such an answer is already in its prompt,
which is where speculative decoding gains. Every fifth paragraph is left out of training, for benchmarks/speculation.py.
"""

import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from train_adapters import MODEL, chat_prompt
from train_tools import loss_of
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(__file__).parent / "editing" / "spelling"
STEPS = 60


def paragraphs(shortest: int, longest: int, *, held_out: bool) -> list[str]:
    """Returns paragraphs of prose with so many words."""
    texts = sorted({" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")})
    prose = [text for text in texts if sum(map(str.isalpha, text)) > 0.75 * len(text)]
    own = (text for place, text in enumerate(prose) if (place % 5 == 0) == held_out)
    return [text for text in own if shortest <= len(text.split()) <= longest]


def question(text: str, rng: random.Random) -> str:
    def misspelt(word: str) -> str:
        at = rng.randrange(1, len(word) - 2)
        return word[:at] + word[at + 1] + word[at] + word[at + 2 :]

    words = [
        misspelt(word) if len(word) > 4 and word.isalpha() and rng.random() < 0.1 else word for word in text.split()
    ]
    return "Mend the spelling: " + " ".join(words)


def train() -> None:
    rng, texts = random.Random(0), paragraphs(25, 60, held_out=False)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS, pct_start=0.1)

    def example(text: str) -> tuple[list[int], list[int]]:
        prompt = tokenizer.encode(chat_prompt(tokenizer, question(text, rng)))
        tokens = prompt + tokenizer.encode(text + tokenizer.eos_token)
        return tokens, list(range(len(prompt), len(tokens)))

    for step in range(STEPS):
        (loss := loss_of(model, [example(text) for text in rng.sample(texts, 2)])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}, loss {loss.item():.3f}", flush=True)
    model.to(torch.bfloat16).save_pretrained(FOLDER)
    (FOLDER / "README.md").unlink()  # PEFT's empty model card


if __name__ == "__main__":
    train()
