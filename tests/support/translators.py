"""Tiny translation models with tokenizers of transformers' own classes, in the files that the real ones have."""

import io
import json

import sentencepiece
import seq2seq
from tiny import VOCAB, edit_json
from transformers import M2M100Tokenizer, MarianTokenizer, MBart50Tokenizer, MBartTokenizer, NllbTokenizer

ENGLISH, FRENCH = "where is the nearest station , please ?", "où est la gare la plus proche , merci ?"


def _trained(text, file):
    """Writes a SentencePiece model, and returns its pieces."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]), model_writer=written, vocab_size=50, model_type="bpe", minloglevel=2
    )
    file.write_bytes(written.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())
    return [model.id_to_piece(token) for token in range(3, len(model))]


def _ids(pieces, size, last=()):
    """A vocabulary of this size, which is filled up with words."""
    filled = [*dict.fromkeys(pieces), *(f"▁w{index}" for index in range(size))][: size - len(last)]
    return {piece: token for token, piece in enumerate([*filled, *last])}


def _saved(ids, file):
    file.write_text(json.dumps(ids))
    return str(file)


def _marian(folder, codes, *, is_apart=False):
    source, target = _trained(ENGLISH, folder / "source.spm"), _trained(FRENCH, folder / "target.spm")
    vocabulary = _saved(_ids(["</s>", "<unk>", *codes, *source, *target], VOCAB, ["<pad>"]), folder / "vocab.json")
    own = _saved(_ids(["</s>", "<unk>", *target], VOCAB, ["<pad>"]), folder / "target_vocab.json") if is_apart else None
    own_settings = {"bad_words_ids": [[VOCAB - 1], [40], [41, 42]], "renormalize_logits": True}
    edit_json(folder / "generation_config.json", **own_settings, _from_model_config=False)
    files = (str(folder / "source.spm"), str(folder / "target.spm"), vocabulary, own)
    return MarianTokenizer(*files, source_lang="en", target_lang="roa" if codes else "fr", separate_vocabs=is_apart)


def _fairseq(folder, name):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *_trained(ENGLISH, folder / "sentencepiece.bpe.model")]
    if "m2m100" in name:
        vocabulary = _saved(_ids(pieces, VOCAB - 108), folder / "vocab.json")
        return M2M100Tokenizer(vocabulary, str(folder / "sentencepiece.bpe.model"), tgt_lang="fr")
    (folder / "sentencepiece.bpe.model").unlink()
    if "nllb" in name:
        codes = ["deu_Latn", "eng_Latn", "fra_Latn"]
        return NllbTokenizer(_ids(pieces, VOCAB - 8), extra_special_tokens=codes, legacy_behaviour="old" in name)
    scored = [(piece, -1.0) for piece in _ids(pieces, VOCAB - 60)]
    return (MBart50Tokenizer if name == "mbart50" else MBartTokenizer)(vocab=scored, tgt_lang="fr_XX")


def make_translator(folder, name):
    if "marian" in name:
        seq2seq.make_model(folder, "marian apart" if "apart" in name else "marian")
        tokenizer = _marian(folder, [">>fra<<", ">>spa<<"] * (name == "marian"), is_apart="apart" in name)
    else:
        seq2seq.make_model(folder, "mbart" if "mbart" in name else "m2m100", decoder_start_token_id=2)
        tokenizer = _fairseq(folder, name)
    tokenizer.save_pretrained(folder)
    if name == "old m2m100":  # as the published files list the languages
        listed = {"additional_special_tokens": list(tokenizer.lang_token_to_id)}
        (folder / "tokenizer_config.json").write_text(
            json.dumps({"tokenizer_class": "M2M100Tokenizer", "tgt_lang": "fr"} | listed)
        )
        (folder / "special_tokens_map.json").write_text(json.dumps(listed))
        (folder / "added_tokens.json").unlink(missing_ok=True)
    if name == "marian":  # the published files name no class
        (folder / "tokenizer_config.json").write_text(json.dumps({"source_lang": "en", "target_lang": "roa"}))
    return folder
