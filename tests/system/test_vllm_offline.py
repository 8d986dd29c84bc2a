"""Scripts written for vLLM's offline API give what transformers and PEFT give."""

import shutil

import pytest
import torch
from tiny import TOLERANCE, VOCAB, expected_distributions

from manylora import ManyLoraError
from manylora.vllm import LLM, EngineArgs, LLMEngine, LoRARequest, SamplingParams, StructuredOutputsParams, TokensPrompt

FOR_LORA = {"enable_lora": True, "max_loras": 1, "max_lora_rank": 8, "max_cpu_loras": 2, "max_num_seqs": 16}
SCORED = {"logprobs": 2, "prompt_logprobs": 1, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def vllm(zoo):
    llm = LLM(model=str(zoo.model), dtype=torch.float32, launcher="threads", **FOR_LORA)
    yield llm
    llm.close()


def lora(zoo, name, number):
    return LoRARequest(name, number, str(zoo.adapters[name]))


def assert_position(zoo, found, token, expected, count):
    likeliest = expected.topk(count).indices.tolist()
    assert next(iter(found)) == token
    assert set(found) == {token, *likeliest}
    for each, entry in found.items():
        assert entry.logprob == pytest.approx(expected[each].item(), abs=TOLERANCE)
        assert entry.rank == (likeliest.index(each) + 1 if each in likeliest else None)
        assert entry.decoded_token == zoo.tokenizer.decode([each])


def assert_as_peft(zoo, result, name):
    prompt = result.prompt_token_ids
    assert result.finished
    assert result.prompt_logprobs[0] is None
    for output in result.outputs:
        tokens = prompt + output.token_ids
        expected = expected_distributions(zoo.model, zoo.adapters[name], tokens)
        positions = [*result.prompt_logprobs[1:], *output.logprobs]
        for at, (token, found) in enumerate(zip(tokens[1:], positions, strict=True)):
            assert_position(zoo, found, token, expected[at], 1 if at < len(prompt) - 1 else 2)
        total = sum(expected[at - 1, tokens[at]].item() for at in range(len(prompt), len(tokens)))
        assert output.cumulative_logprob == pytest.approx(total, abs=10 * TOLERANCE)
        assert (output.finish_reason, output.stop_reason, output.finished()) == ("length", None, True)


def test_the_engine_loop_of_a_multi_lora_script(zoo, caplog):
    engine = LLMEngine.from_engine_args(EngineArgs(model=str(zoo.model), launcher="threads", **FOR_LORA))
    assert "max_lora_rank has no effect" in caplog.text
    names = [None, "three", "wide", None, "three"]
    waiting = [
        (
            f"prompt number {index}",
            SamplingParams(temperature=0.8 * (index % 2), top_k=5, presence_penalty=0.2, **SCORED),
            name and lora(zoo, name, len(name)),
        )
        for index, name in enumerate(names)
    ]
    done, count = {}, 0
    while waiting or engine.has_unfinished_requests():
        if waiting:
            prompt, params, adapter = waiting.pop(0)
            engine.add_request(str(count), prompt, params, lora_request=adapter)
            count += 1
        done |= {result.request_id: result for result in engine.step() if result.finished}
    engine.close()
    for index, name in enumerate(names):
        assert done[str(index)].prompt == f"prompt number {index}"
        assert_as_peft(zoo, done[str(index)], name)


def test_generate_takes_one_adapter_or_one_for_each_prompt(zoo, vllm):
    params, five = SamplingParams(n=2, **SCORED), lora(zoo, "five", 1)
    for result in vllm.generate(["one", "two"], params, lora_request=five):
        assert (result.lora_request, len(result.outputs)) == (five, 2)
        assert_as_peft(zoo, result, "five")
    same_name_and_id = LoRARequest("five", 1, zoo.adapters["late"])
    prompts = ["text", {"prompt": "in a dict"}, TokensPrompt(prompt_token_ids=[5, 6, 7])]
    results = vllm.generate(prompts, params, lora_request=[five, None, same_name_and_id], use_tqdm=False)
    assert [result.prompt for result in results] == ["text", "in a dict", None]
    for result, name in zip(results, ["five", None, "late"], strict=True):
        assert_as_peft(zoo, result, name)


def test_load_inplace_reads_the_files_again(zoo, vllm, tmp_path):
    for name in ("one", "early"):
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
        adapter = LoRARequest("a", 7, shutil.copytree(zoo.adapters[name], tmp_path / "a"), load_inplace=True)
        assert_as_peft(zoo, vllm.generate("abc", SamplingParams(**SCORED), lora_request=adapter)[0], name)


def test_defaults_and_stop_reasons(vllm):
    def answer(**values):
        return vllm.generate("abc", SamplingParams(seed=3, ignore_eos=True, **values))[0].outputs[0]

    plain = answer(allowed_token_ids=list(range(64, 90)))
    assert (len(plain.token_ids), plain.logprobs, plain.cumulative_logprob) == (16, None, None)
    stop = plain.text[5:8]
    for keeps in (False, True):
        cut = answer(allowed_token_ids=list(range(64, 90)), stop=["???", stop], include_stop_str_in_output=keeps)
        assert (cut.text, cut.finish_reason, cut.stop_reason) == (plain.text[: 8 if keeps else 5], "stop", stop)
    first = answer().token_ids[0]
    assert answer(stop_token_ids=[first]).stop_reason == first
    assert len(answer(max_tokens=1, logprobs=-1).logprobs[0]) == VOCAB
    assert answer(detokenize=False).text == ""
    assert len(vllm.generate([1] * 250, SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs[0].token_ids) == 6
    assert len(vllm.generate("abc")[0].outputs[0].token_ids) <= 16


def test_chat_and_structured_outputs(vllm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    (result,) = vllm.chat([{"role": "user", "content": "hi"}], params)
    assert result.prompt == "[user]hi[answer]"
    assert result.prompt_token_ids == vllm.get_tokenizer().encode(result.prompt)
    assert result.outputs[0].text in ("yes", "no")


def test_the_engines_seed_repeats_a_run_and_tools_reach_the_template(zoo):
    runs, tools = [], [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    for _ in range(2):
        template = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}:"
        llm = LLM(zoo.model, seed=5, launcher="threads", chat_template=template)
        results = llm.chat([[{"role": "user", "content": "hi"}]] * 2, tools=tools)
        llm.close()
        assert results[0].prompt == "add:"
        runs.append([result.outputs[0].token_ids for result in results])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_an_aborted_or_failed_request_leaves_the_others(vllm):
    engine, done, errors = vllm.llm_engine, [], []
    engine.add_request("aborted", "a", SamplingParams(max_tokens=200, ignore_eos=True, prompt_logprobs=0))
    engine.add_request("failed", "a", SamplingParams(allowed_token_ids=[1], logit_bias={1: float("-inf")}))
    engine.add_request("kept", "a", SamplingParams())
    with pytest.raises(ManyLoraError, match="no open request"):
        engine.add_request("kept", "a", SamplingParams())
    engine.abort_request(["aborted"])
    while engine.has_unfinished_requests():
        try:
            done += [result.request_id for result in engine.step()]
        except ManyLoraError as error:
            errors.append(str(error).partition(":")[0])
    assert (done, errors) == (["kept"], ["request 'failed'"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: LLM("m", hf_overrides={"a": 1}, pooler_config=1), "hf_overrides is not.*pooler_config is not"),
        (lambda _: SamplingParams(best_of=3, logits_processors=[print]), "'best_of', 'logits_processors'"),
        (lambda _: SamplingParams(temperature=-1), "temperature is -1"),
        (lambda _: LoRARequest("a", 0, "path"), "lora_int_id is 0"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal_data"),
        (lambda llm: llm.generate("a", lora_request="name"), "expected manylora.vllm's LoRARequest"),
        (lambda llm: llm.generate("a", lora_request=[None, None]), "1 prompts and 2 LoRARequests"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("a", 1, "/no/such")), "/no/such"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}], chat_template="x"), "chat_template"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(vllm, call, message):
    with pytest.raises(ManyLoraError, match=message):
        call(vllm)
