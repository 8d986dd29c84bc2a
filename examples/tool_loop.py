"""Lets an adapter call a weather tool, through OpenAI's client. A server in another process runs the model.

manylora serve HuggingFaceTB/SmolLM2-135M-Instruct --adapters examples/tools
python examples/tool_loop.py "What is the weather in Oslo?"    # needs `pip install openai`
"""

import argparse
import json

import openai

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]
MAX_TURNS = 4


def get_weather(city):
    """Stands in for a weather service."""
    return {"celsius": 3 * len(city), "sky": "cloudy"}


def answer(client, question):
    messages = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        response = client.chat.completions.create(
            model="weather", messages=messages, tools=TOOLS, temperature=0, max_tokens=64
        )
        messages.append(message := response.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = json.dumps(get_weather(**json.loads(call.function.arguments)))
            print(f"{call.function.name}({call.function.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise SystemExit(f"no answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="What is the weather in Oslo?")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    print(answer(openai.OpenAI(base_url=f"{arguments.url}/v1", api_key="none"), arguments.question))
