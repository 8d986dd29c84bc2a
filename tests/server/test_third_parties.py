"""Other people's clients against a server with real weights: SmolLM2, and the example adapter that calls a tool."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import serving
from transformers import AutoModelForCausalLM, AutoTokenizer

from manylora import LLM

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("third_parties")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples"
GREEDY = {"model": "weather", "temperature": 0, "max_completion_tokens": 64}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]
WEATHER = json.dumps({"celsius": 17, "sky": "foggy"})


class Place(pydantic.BaseModel):
    city: str


def asking(city):
    """The tests ask only about cities that the adapter was not trained on."""
    assert city not in (EXAMPLES / "train_tools.py").read_text()
    return [{"role": "user", "content": f"What is the weather in {city}?"}]


def result_of(call):
    return {"role": "tool", "tool_call_id": call.id, "content": WEATHER}


def assert_reports_the_weather(text, city):
    assert all(word in text for word in ("17", "foggy", city)), text


@pytest.fixture(scope="module")
def url():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        with LLM(MODEL, EXAMPLES / "tools", dtype="float32") as llm, serving(llm) as server:
            yield server.url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        yield client


def whole(client, **request):
    response = client.chat.completions.with_raw_response.create(**GREEDY, **request)
    ChatCompletion.model_validate_json(response.text, strict=True)
    return response.parse().choices[0]


def streamed(client, **request):
    with client.chat.completions.stream(**GREEDY, **request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk.to_json() for event in stream if event.type == "chunk"]
        *_, last = [ChatCompletionChunk.model_validate_json(chunk, strict=True) for chunk in chunks]
        assert last.usage.completion_tokens
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize(("ask", "city"), [(whole, "Oslo"), (streamed, "Nairobi")])
def test_the_openai_clients_tool_loop(client, ask, city):
    first = ask(client, messages=asking(city), tools=TOOLS, tool_choice="auto")
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": city}
    assert not first.message.content
    second = ask(client, messages=[*asking(city), first.message, result_of(call)], tools=TOOLS, tool_choice="auto")
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None)
    assert_reports_the_weather(second.message.content, city)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_small_talk_calls_nothing(client, ask):
    choice = ask(client, messages=[{"role": "user", "content": "Good evening!"}], tools=TOOLS, tool_choice="auto")
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert choice.message.content
    assert "tool_call" not in choice.message.content


def test_parse_with_a_pydantic_model(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        is_in_europe: bool

    messages, request = [], GREEDY | {"model": "tiny", "response_format": Capital}
    for country in ("France", "Italy"):  # the second request holds the first one's parsed message
        messages.append({"role": "user", "content": f"What is the capital of {country}? Answer in JSON."})
        response = client.chat.completions.with_raw_response.parse(messages=messages, **request)
        ChatCompletion.model_validate_json(response.text, strict=True)
        messages.append(response.parse().choices[0].message)
        assert isinstance(messages[-1].parsed, Capital)


def test_parse_with_a_pydantic_tool(client):
    request = GREEDY | {"tools": [openai.pydantic_function_tool(Place, name="get_weather")]}
    message = client.chat.completions.parse(messages=asking("Lisbon"), **request).choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Place(city="Lisbon")
    response = client.chat.completions.parse(messages=[*asking("Lisbon"), message, result_of(call)], **request)
    assert_reports_the_weather(response.choices[0].message.content, "Lisbon")


def test_the_example_loop_answers_from_its_tool(url):
    command = [sys.executable, EXAMPLES / "tool_loop.py", asking("Oslo")[0]["content"], "--url", url]
    call, answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert call.startswith('get_weather({"city": "Oslo"})')
    assert all(str(value) in answer for value in json.loads(call.partition(" -> ")[2]).values())
    assert sum(file.stat().st_size for file in (EXAMPLES / "tools" / "weather").iterdir()) < 1.5e6


@pytest.mark.parametrize("streaming", [False, True])
def test_langchains_bind_tools(url, monkeypatch, streaming):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def get_weather(city: str) -> str:
        """Looks up the weather in a city."""
        return WEATHER

    model = ChatOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, streaming=streaming, **GREEDY)
    model = model.bind_tools([get_weather])
    message = model.invoke(asking("Montreal"))
    (call,) = message.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Montreal"})
    answer = model.invoke([*asking("Montreal"), message, get_weather.invoke(call)])
    assert not answer.tool_calls
    assert_reports_the_weather(answer.content, "Montreal")


def write_task(folder, name, rows, **settings):
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": "text"} | source | settings))


def test_lm_eval_gets_transformers_scores_and_texts(url, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = [
        {"text": "The capital of France is", "choices": ["Paris", "a kind of cheese"], "label": 0},
        {"text": "One, two, three, four,", "choices": ["purple elephants", "five"], "label": 1},
    ]
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    write_task(tmp_path, "choose", rows, **choosing, metric_list=[{"metric": "acc"}])
    writing = {"output_type": "generate_until", "generation_kwargs": {"until": ["."], "max_gen_toks": 6}}
    write_task(tmp_path, "write", rows, **writing, doc_to_target="{{choices[label]}}")
    server = f"model=tiny,base_url={url}/v1/completions,tokenizer={tmp_path / 'tokenizer'},max_retries=1"
    command = [sys.executable, "-m", "lm_eval", "--model=local-completions", f"--model_args={server}", "--batch_size=2"]
    command += ["--tasks=choose.yaml,write.yaml", "--log_samples", "--output_path=out"]
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE"), "1")
    environment = os.environ | offline | {"HF_HOME": str(tmp_path / "cache"), "OPENAI_API_KEY": "none"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    def answers(task):
        (file,) = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in file.read_text().splitlines()]

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    for row, scores, (text,) in zip(rows, answers("choose"), answers("write"), strict=True):
        prompt = tokenizer(row["text"], return_tensors="pt")
        start = prompt.input_ids.shape[1]
        for choice, (score, _) in zip(row["choices"], scores, strict=True):
            tokens = torch.tensor(tokenizer.encode(f"{row['text']} {choice}"))
            logprobs = model(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
            assert float(score) == pytest.approx(logprobs.gather(1, tokens[start:, None]).sum().item(), abs=1e-2)
        written = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, start:]
        assert text == tokenizer.decode(written, skip_special_tokens=True).partition(".")[0]
