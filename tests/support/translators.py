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
    if name == "m2m100":
        vocabulary = _saved(_ids(pieces, VOCAB - 108), folder / "vocab.json")
        return M2M100Tokenizer(vocabulary, str(folder / "sentencepiece.bpe.model"))
    (folder / "sentencepiece.bpe.model").unlink()
    if "nllb" in name:
        codes = ["deu_Latn", "eng_Latn", "fra_Latn"]
        return NllbTokenizer(_ids(pieces, VOCAB - 8), extra_special_tokens=codes, legacy_behaviour="old" in name)
    scored = [(piece, -1.0) for piece in _ids(pieces, VOCAB - 60)]
    return (MBart50Tokenizer if name == "mbart50" else MBartTokenizer)(vocab=scored)


def make_translator(folder, name):
    if "marian" in name:
        seq2seq.make_model(folder, "marian apart" if "apart" in name else "marian")
        tokenizer = _marian(folder, [">>fra<<", ">>spa<<"] * (name == "marian"), is_apart="apart" in name)
    else:
        tokenizer = _fairseq(seq2seq.make_model(folder, "mbart" if "mbart" in name else "m2m100"), name)
    tokenizer.save_pretrained(folder)
    return folder
