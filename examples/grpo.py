"""Teaches an adapter to answer in capitals, by GRPO. A server in another process does the sampling.

    manylora serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 \\
        --allow-adapter-uploads --enable-sleep-mode --logprobs-mode processed_logprobs
    python examples/grpo.py    # needs `pip install peft`
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

import manylora

QUESTIONS = ["What is a dog?", "Why is the sky blue?", "Name a colour."]
GROUP, TOKENS, TEMPERATURE, CLIP = 8, 8, 1.2, 0.2


def reward(text):
    return sum("A" <= character <= "Z" for character in text) / max(len(text), 1)


def logprobs_of(policy, result):
    """The trainer's own log-probabilities of a group's answers, which all have the same length."""
    answers = torch.tensor([output.token_ids for output in result.outputs])
    tokens = torch.cat([torch.tensor(result.prompt_token_ids).expand(len(answers), -1), answers], 1)
    logits = policy(tokens[:, :-1], logits_to_keep=answers.shape[1]).logits
    return (logits / TEMPERATURE).log_softmax(-1).gather(2, answers[:, :, None])[:, :, 0]


def learn(policy, result):
    """Adds one group's gradient. Returns its mean reward, and how far the server's log-probabilities are from ours."""
    rewards = torch.tensor([reward(output.text) for output in result.outputs])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    gaps = logprobs_of(policy, result) - torch.tensor([output.logprobs for output in result.outputs])
    ratios = gaps.exp()
    loss = -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    loss.backward()
    return rewards.mean().item(), gaps.abs().max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the server's base model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    options = parser.parse_args()

    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32), config)
    optimizer = torch.optim.Adam([each for each in policy.parameters() if each.requires_grad], options.learning_rate)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]

    with manylora.connect(options.url) as server:
        for step in range(options.steps):
            server.add_adapter("policy", get_peft_model_state_dict(policy), config=config)
            server.wake_up()
            params = manylora.SamplingParams(
                n=GROUP, max_tokens=TOKENS, ignore_eos=True, temperature=TEMPERATURE, logprobs=0, seed=step
            )
            results = server.chat(chats, params, "policy")
            server.sleep(level=1)  # on a shared GPU, the trainer now has the engine's memory

            rewards, gaps = zip(*(learn(policy, result) for result in results), strict=True)
            optimizer.step()
            optimizer.zero_grad()
            example = results[0].outputs[0].text
            print(f"step {step}: reward {sum(rewards) / len(rewards):.3f}, gap {max(gaps):.0e}, {example!r}")
        server.add_adapter("policy", get_peft_model_state_dict(policy), config=config)
        server.wake_up()


if __name__ == "__main__":
    main()
