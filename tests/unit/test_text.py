"""Text prompts, chat, streaming and stop strings."""

import functools
import json
import shutil

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_model, make_tokenizer, prompts, sampled
from transformers import AutoTokenizer, LlamaTokenizer

from manylora import LLM, ManyLoraError, ManyLoraWarning
from manylora.formats.tokenizer_files import read_tokenizer_files
from manylora.frontend.text import TextStream, Tokenizer

MESSAGES = [{"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": "你好 🙂"}]
WORDS = ["<unk>", "<s>", "</s>", "▁Hello", "▁world", "<0xC3>", "<0xA9>", "▁"]
SENTENCEPIECE = LlamaTokenizer(vocab={word: index for index, word in enumerate(WORDS)}, merges=[])


def stream_text(decode, prompt, tokens, stop=(), special_texts=None, **options):
    stream, text = TextStream(decode, prompt, stop, special_texts, **options), ""
    for index, token in enumerate(tokens):
        text += stream.add([token], is_last=index == len(tokens) - 1)
        if stream.has_stopped:
            break
    return text


@given(st.binary(max_size=12) | st.text(max_size=8).map(str.encode), st.booleans())
def test_pieces_join_to_the_decoded_whole(data, is_byte_level):
    def decode(tokens):
        return bytes(tokens).decode(errors="replace")

    assert stream_text(decode, [65], list(data), is_byte_level=is_byte_level) == decode(data)


def test_only_a_tokenizer_that_joins_bytes_is_taken_for_one(zoo, tmp_path):
    SENTENCEPIECE.save_pretrained(tmp_path)
    kinds = [Tokenizer(read_tokenizer_files(folder), b"{}").is_byte_level for folder in (zoo.model, tmp_path)]
    assert kinds == [True, False]


@given(st.lists(st.text("abé", min_size=1, max_size=3)), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string(words, stop):
    text = "".join(words)
    ends = [(text.index(each) + len(each), text.index(each)) for each in stop if each in text]
    got = stream_text(lambda tokens: "".join(words[t] for t in tokens), [], range(len(words)), stop)
    assert got == (text[: min(ends)[1]] if ends else text)


@given(
    st.lists(st.tuples(st.text("ab<", min_size=1, max_size=3), st.booleans())),
    st.lists(st.text("ab<", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_a_stop_string_is_found_with_or_without_the_special_tokens_which_the_text_skips(words, stop):
    special = {token: word for token, (word, is_special) in enumerate(words) if is_special}
    spelled = [(letter, not is_special) for word, is_special in words for letter in word]

    def decode(tokens):
        return "".join(words[token][0] for token in tokens if token not in special)

    def cuts(count):
        """Where the text would end for the first match in `count` tokens, with special tokens and then without."""
        letters = spelled[: sum(len(word) for word, _ in words[:count])]
        for view in (letters, [each for each in letters if each[1]]):
            text = "".join(letter for letter, _ in view)
            if ends := [(text.index(each) + len(each), text.index(each)) for each in stop if each in text]:
                yield sum(is_shown for _, is_shown in view[: min(ends)[1]])

    tokens = list(range(len(words)))
    end = next((min(cuts(count)) for count in range(len(words) + 1) if list(cuts(count))), None)
    assert stream_text(decode, [], tokens, stop, special) == decode(tokens)[:end]


def test_a_stop_string_that_is_a_special_token(zoo, tmp_path):
    tokenizer = make_tokenizer(folder := zoo.copy("one", tmp_path))
    tokenizer.add_special_tokens({"extra_special_tokens": ["ab"]})
    tokenizer.save_pretrained(folder)
    special, letter = tokenizer.convert_tokens_to_ids(["ab", "x"])
    biased = functools.partial(sampled, 20, logit_bias={special: 49.0, letter: 50.0}, no_repeat_ngram_size=3)
    with zoo.engine(adapters=tmp_path) as llm:
        for stop, options in (("ab", {}), ("xab", {}), ("ab", {"num_beams": 2, "length_penalty": 0})):
            params = biased(stop=[stop], forced_bos_token_id=letter, **options)
            (output,) = llm.generate("y", params, "one")[0].outputs
            *before, last = output.token_ids
            assert (last, output.finish_reason, special in before) == (special, "stop", False)
            assert output.text + stop == tokenizer.decode(output.token_ids)
            assert "".join(piece.text for piece in llm.stream("y", params, "one")) == output.text
        (whole,) = llm.generate("y", biased(stop=["zzzz"]), "one")[0].outputs
    assert special in whole.token_ids
    assert whole.text == tokenizer.decode(whole.token_ids, skip_special_tokens=True)


def test_a_sentencepiece_answer_keeps_its_first_space():
    assert stream_text(SENTENCEPIECE.decode, [3], [4, 7, 5, 6, 3]) == " world é Hello"


@given(st.lists(st.integers(0, 7), max_size=20))
def test_tokens_give_the_same_text_together_as_one_by_one(tokens):
    decode = functools.partial(SENTENCEPIECE.decode, skip_special_tokens=True)
    stream = TextStream(decode, [3], ())
    assert stream.add(tokens, is_last=True) == stream_text(decode, [3], tokens)


@pytest.mark.parametrize(
    ("family", "named"), [("llama", "GPT2TokenizerFast"), ("qwen2", "LlamaTokenizerFast"), ("gpt2", None)]
)
def test_the_tokenizer_is_the_one_that_transformers_would_choose(zoo, tmp_path, family, named):
    shutil.copy(zoo.model / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    (tmp_path / "config.json").write_text(config := json.dumps({"model_type": family}))
    ours = Tokenizer(read_tokenizer_files(tmp_path), config.encode()).backend
    assert type(ours) is type(AutoTokenizer.from_pretrained(tmp_path))


def test_text_in_and_out(zoo, llm):
    (result,) = llm.generate("Grüße 🙂", sampled(60), "one")
    assert result.prompt_token_ids == zoo.tokenizer.encode("Grüße 🙂")
    assert result.outputs[0].text == zoo.tokenizer.decode(result.outputs[0].token_ids, skip_special_tokens=True)
    assert llm.score("Grüße 🙂") == llm.score(result.prompt_token_ids)


def test_stop_strings(zoo, llm):
    letters = {zoo.tokenizer.convert_tokens_to_ids(letter): 30.0 for letter in ("a", "b", "cd", "ef")}
    (whole,) = llm.generate("x", sampled(40, logit_bias=letters, temperature=3))[0].outputs
    stop = whole.text[11:16]
    (stopped,) = llm.generate("x", sampled(40, logit_bias=letters, temperature=3, stop=["zz", stop]))[0].outputs
    assert (stopped.text, stopped.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert len(stopped.token_ids) <= 16
    (later,) = llm.generate("x", sampled(40, logit_bias=letters, temperature=3, stop=stop, min_tokens=20))[0].outputs
    assert later.text.startswith(whole.text[:16])


def test_streamed_pieces_join_to_the_result(llm):
    inputs, params, names = ["é", "abc"], sampled(40, n=2, logprobs=2, stop="e"), ["wide", None]
    pieces = list(llm.stream(inputs, params, names))
    for prompt_index, result in enumerate(llm.generate(inputs, params, names)):
        for output in result.outputs:
            own = [piece for piece in pieces if (piece.prompt_index, piece.index) == (prompt_index, output.index)]
            assert "".join(piece.text for piece in own) == output.text
            for field in ("token_ids", "logprobs", "top_logprobs"):
                assert [item for piece in own for item in getattr(piece, field)] == getattr(output, field)
            assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [output.finish_reason]


def test_closing_a_stream_frees_its_request(llm):
    pieces = llm.stream(prompts(3), sampled(250, n=200))
    next(pieces)
    pieces.close()
    llm.score(prompts(2))
    assert llm._engine.stats().kv_blocks_used == 0


def test_chat(zoo, llm):
    expected = zoo.tokenizer.encode("[system]Be {{ brief }}.[user]你好 🙂[answer]")
    assert llm.chat(MESSAGES, sampled())[0].outputs == llm.generate([expected], sampled())[0].outputs
    assert [result.prompt_token_ids for result in llm.chat([MESSAGES, MESSAGES], sampled(1))] == [expected] * 2
    for bad in ("hello", ["hello"], [[]], [{"role": "user"}]):
        with pytest.raises(ManyLoraError, match=r"expected a (list|dict)"):
            llm.chat(bad)


def test_a_chat_template_from_a_file_as_windows_saves_it(zoo, tmp_path):
    (tmp_path / "chat.jinja").write_bytes("\ufeff{{ messages[1].content }}\r\n!".encode())
    with zoo.engine(chat_template=tmp_path / "chat.jinja") as llm:
        assert llm.chat(MESSAGES, sampled(1))[0].prompt_token_ids == zoo.tokenizer.encode("你好 🙂\n!")


def test_an_adapter_uses_the_tokenizer_and_template_beside_it(zoo, tmp_path):
    own = make_tokenizer(zoo.copy("one", tmp_path), template="{{ messages[0].role }}", shift=5)
    (zoo.copy("three", tmp_path) / "added_tokens.json").write_text('{"<end>": 256}')
    with zoo.engine(adapters=tmp_path) as llm:
        llm.add_adapter("one", tmp_path / "one")
        shutil.rmtree(tmp_path / "one")
        one, three, base = llm.chat([MESSAGES] * 3, sampled(), ["one", "three", None])
    assert one.prompt_token_ids == own.encode("system") != zoo.tokenizer.encode("system")
    assert one.outputs[0].text == own.decode(one.outputs[0].token_ids, skip_special_tokens=True)
    assert three.prompt_token_ids == base.prompt_token_ids


def test_a_missing_tokenizer_is_an_error_only_for_text(zoo, tmp_path):
    model = make_model(tmp_path, num_hidden_layers=1)
    with LLM(model) as llm:
        assert llm.generate(prompts(4), sampled())[0].outputs[0].text == ""
        for call in (lambda: llm.generate("hi"), lambda: llm.generate(prompts(4), sampled(stop="x"))):
            with pytest.raises(ManyLoraError, match="holds no tokenizer"):
                call()
    with LLM(model, tokenizer=zoo.model) as llm:
        assert llm.generate("hi", sampled())[0].prompt_token_ids == zoo.tokenizer.encode("hi")


def test_an_adapters_tokenizer_may_be_a_sentencepiece_model_and_a_broken_one_fails_alone(zoo, tmp_path):
    folder, text = zoo.copy("one", tmp_path), "the keeper of the light"
    options = {"model_type": "bpe", "vocab_size": 30, "minloglevel": 2}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text] * 9), model_writer=file, **options)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": false}')
    (zoo.copy("three", tmp_path) / "tokenizer.json").write_text("{")
    with zoo.engine(adapters=tmp_path) as llm:
        with (
            pytest.warns(ManyLoraWarning, match="no text"),
            pytest.raises(ManyLoraError, match=r"tokenizer in .*three"),
        ):
            llm.generate(text, sampled(1), "three")
        own, base = llm.generate([text] * 2, sampled(1), ["one", None])
    assert own.prompt_token_ids == sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)
    assert base.prompt_token_ids == zoo.tokenizer.encode(text)
