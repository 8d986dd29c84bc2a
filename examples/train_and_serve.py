"""Alternates PEFT's training steps with generation: python examples/train_and_serve.py (needs `pip install peft`)."""

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from manylora import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "The capital of Atlantis is", " Poseidonia."

config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
student = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
optimizer = torch.optim.AdamW([each for each in student.parameters() if each.requires_grad], lr=2e-3)
tokens = AutoTokenizer.from_pretrained(MODEL)(QUESTION + ANSWER, return_tensors="pt").input_ids

with LLM(MODEL) as llm:
    for _ in range(4):
        for _ in range(4):
            loss = student(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        llm.add_adapter("student", get_peft_model_state_dict(student), config=config)
        (result,) = llm.generate(QUESTION, SamplingParams(max_tokens=6, temperature=0), "student")
        print(f"loss {loss.item():.2f}, version {result.adapter_version}: {result.outputs[0].text!r}")
