"""Tiny encoder-decoder models, and transformers' answers."""

import functools

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import TOLERANCE, VOCAB
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from manylora import SamplingParams

_T5 = {"d_model": 30, "d_kv": 7, "d_ff": 41, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 3}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12, "decoder_start_token_id": 0}
_BART = {"d_model": 30, "max_position_embeddings": 96, "encoder_layers": 2, "decoder_layers": 3}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_attention_heads": 3, f"{_side}_ffn_dim": 41}
_MARIAN = _BART | {"pad_token_id": VOCAB - 1, "decoder_start_token_id": VOCAB - 1, "scale_embedding": True}
_MARIAN |= {"activation_function": "swish"}
CONFIGS = {
    "t5": ("t5", _T5),
    "flan": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", _T5),
    "bart": ("bart", _BART),
    "mbart": ("mbart", _BART | {"scale_embedding": True, "decoder_start_token_id": 7, "tie_word_embeddings": False}),
    "m2m100": ("m2m_100", _BART),
    "marian": ("marian", _MARIAN),
    "marian apart": ("marian", _MARIAN | {"share_encoder_decoder_embeddings": False}),
}


def make_model(folder, name, **changes):
    torch.manual_seed(0)
    family, options = CONFIGS[name]
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(family, vocab_size=VOCAB, **options | changes))
    if name in ("flan", "mt5"):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if tensor.dim() > 1:
                tensor.normal_(0, 0.5 if "bias" in key else 1.2 / tensor.shape[-1] ** 0.5)
            else:
                tensor.add_(0.2 * torch.randn_like(tensor))
        if family == "m2m_100":  # like a trained one, it never predicts the pad token
            model.model.shared.weight[model.config.pad_token_id] = 0
    model.save_pretrained(folder)
    return folder


def make_adapter(folder, model, saves_tables=False, **options):
    torch.manual_seed(sum(folder.name.encode()))
    config = LoraConfig(**{"r": 3, "lora_alpha": 6, "task_type": "SEQ_2_SEQ_LM"} | options)
    adapted = get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(model), config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    adapted.save_pretrained(folder, save_embedding_layers=saves_tables and "auto")
    return folder


@functools.lru_cache(32)
def reference(model, adapter=None):
    base = AutoModelForSeq2SeqLM.from_pretrained(model, dtype=torch.float32)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


def expected_scores(network, source, target, first=None):
    start = torch.tensor([[first or network.generation_config.decoder_start_token_id, *target[:-1]]])
    with torch.no_grad():
        logits = network(input_ids=torch.tensor([source]), decoder_input_ids=start).logits[0]
    return logits.log_softmax(-1)[range(len(target)), target].tolist()


_THEIR_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "n": "num_return_sequences"}


def unpadded(tokens):
    """Replaces M2M100's pad token, which is refused."""
    return [3 if token == 1 else token for token in tokens]


def params_of(options):
    return SamplingParams(temperature=0, logprobs=0, **options)


def assert_generates(result, network, options):
    """The tokens and the beams' scores are those of transformers' `generate`."""
    theirs = {_THEIR_NAMES.get(name, name): value for name, value in options.items()}
    prompt, has_encoder = result.prompt_token_ids, network.config.is_encoder_decoder
    if "stop_token_ids" in theirs:
        theirs["eos_token_id"] = [network.generation_config.eos_token_id, *theirs.pop("stop_token_ids")]
    ids = torch.tensor([prompt])
    expected = network.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **theirs,
    )
    answers = expected.sequences[:, 1 if has_encoder else len(prompt) :].tolist()
    if "beam_indices" in expected:
        answers = [tokens[:length] for tokens, length in zip(answers, (expected.beam_indices >= 0).sum(1), strict=True)]
        scores = [output.score for output in result.outputs]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=TOLERANCE)
    assert [output.token_ids for output in result.outputs] == answers
    for output in result.outputs if has_encoder else ():
        scores = expected_scores(network, prompt, output.token_ids, options.get("decoder_start_token_id"))
        assert output.logprobs == pytest.approx(scores, abs=TOLERANCE)
