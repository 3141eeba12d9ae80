"""Models whose tokenizers or tables of embeddings depart from the usual."""

import importlib
import json
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_chat import counting, tiny_tokenizer
from tiny_models import _ENGLISH, _GERMAN, PAIRS, _config, _numbered, _pieces, _sentencepiece, _unigram

import seqlab as sl
from seqlab.vocab.encoding import decode_texts
from seqlab.widgets.batch_views import Spelling

LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}
BRIEF = {"generation": {"max_new_tokens": 3}}


def saved(folder, tokenizer, config, auto_class=hf.AutoModelForSeq2SeqLM):
    torch.manual_seed(0)
    for part in (auto_class.from_config(config), tokenizer):
        part.save_pretrained(folder)
    return folder


def rows_of(task, side):
    sides = [batch.sides[side] for batch in task.updates(batch_tokens=4096, seed=0, epoch=0)]
    return [
        row[:length].tolist() for each in sides for row, length in zip(each.ids, each.lengths, strict=True)
    ]


def test_madlad_gets_its_tag_and_its_unknown_token(tmp_path, said):
    tokenizer = _unigram(
        hf.T5Tokenizer, ["<unk>", "<s>", "</s>", "<2de>", "<2en>"], [], pad_token="<s>", extra_ids=0
    )
    folder = saved(tmp_path / "stock", tokenizer, _config("t5", tokenizer))
    for given in (folder, tokenizer):
        found = sl.coverage(given, ["aɓa"])
        assert found.unknown_rate > 0 and found.characters.problem.tolist() == ["lost"]
    task = sl.Translation(folder, [*PAIRS, ("A dog.", "ɓa")], **LANGUAGES)
    assert (task.describe()["prefix"], task.report.tokens_added[-1]) == ("<2de> ", "ɓ")
    assert all(3 in row[:2] and row.count(2) == 1 for row in rows_of(task, "source"))
    run = sl.train(task, tmp_path / "run", steps=1)
    assert hf.AutoTokenizer.from_pretrained(run.model_dir)("ɗ").input_ids[-2:] == [0, 2]
    assert sl.Translator(folder, tgt_lang="en").direction.prefix == "<2en> "
    assert "has no tag" not in said()
    sl.Translator(folder, src_lang="en", tgt_lang="deu")
    assert "has no tag <2deu>" in said()


@pytest.mark.parametrize("opens_with_bos", [False, True])
def test_t5gemma_starts_from_bos_and_every_target_ends(opens_with_bos, tmp_path):
    letters = sorted(set("".join(_ENGLISH + _GERMAN).replace(" ", "▁")))
    vocab = _numbered(
        ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *letters, *(f"<0x{n:02X}>" for n in range(256))]
    )
    tokenizer = hf.GemmaTokenizer(vocab=vocab, add_bos_token=opens_with_bos)
    stack = {"vocab_size": len(vocab), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    stack |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    folder = saved(
        tmp_path / "stock", tokenizer, hf.T5GemmaConfig(encoder=stack, decoder=stack, vocab_size=len(vocab))
    )
    task = sl.Translation(folder, PAIRS, valid=PAIRS[:2], max_target_length=30, **LANGUAGES, **BRIEF)
    assert task.report.truncated and all(row[-1] == 1 and 2 not in row for row in rows_of(task, "target"))
    batch = next(task.batches())
    assert torch.equal(
        batch["decoder_input_ids"], task.model.prepare_decoder_input_ids_from_labels(batch["labels"])
    )
    run = sl.train(task, tmp_path / "run", steps=2)
    assert hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir).generate(batch["input_ids"])[0, 0] == 2

    denoising = sl.Denoising(folder, _ENGLISH, max_length=48)  # which adds sentinels to both stacks
    assert next(denoising.batches())["decoder_input_ids"][0, 0] == 2
    reloaded = hf.AutoModelForSeq2SeqLM.from_pretrained(
        sl.train(denoising, tmp_path / "more", steps=1).model_dir
    )
    assert reloaded.config.encoder.vocab_size == reloaded.config.decoder.vocab_size > len(vocab)


def test_byt5_counts_sentinels_down_unless_its_run_began_otherwise(tmp_path):
    tokenizer = hf.ByT5Tokenizer()
    folder = saved(tmp_path / "stock", tokenizer, _config("t5", tokenizer))

    def sentinels(task):
        return [index for index in rows_of(task, "input")[0] if index > 200][:2]

    def stop(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    def first_release():
        task = sl.Denoising(folder, _ENGLISH, max_length=64)
        task.match_run({})
        task.match_run = lambda _: None
        assert sentinels(task) == [259, 260] and "sentinels" not in task.describe()
        return task

    task, call = sl.Denoising(folder, _ENGLISH, max_length=64), {"steps": 4, "batch_tokens": 200}
    assert sentinels(task) == [258, 257]
    unbroken = sl.train(first_release(), tmp_path / "unbroken", **call)
    sl.train(first_release(), tmp_path / "old", progress=stop, **call)
    assert np.array_equal(sl.train(task, tmp_path / "old", **call).history.loss, unbroken.history.loss)
    assert sentinels(task) == [259, 260]
    assert sl.train(task, tmp_path / "new", **call).task_description["sentinels"] == "the last bytes"
    assert sentinels(task) == [258, 257]


@pytest.mark.parametrize("larger", ["source", "target"])
def test_marian_with_a_vocabulary_for_each_side(larger, tmp_path):
    sizes = {}
    for side, texts in {"source": _ENGLISH, "target": _GERMAN}.items():
        proto = _sentencepiece("unigram", texts)
        (tmp_path / f"{side}.spm").write_bytes(proto.SerializeToString())
        unused = [f"unused{number}" for number in range(90 * (side == larger))]
        vocab = _numbered(["</s>", "<unk>", "<pad>", *unused, *(piece for piece, _ in _pieces(proto))])
        (tmp_path / f"{side}.json").write_text(json.dumps(vocab))
        sizes[side] = len(vocab)
    files = (str(tmp_path / name) for name in ("source.spm", "target.spm", "source.json", "target.json"))
    tokenizer = hf.MarianTokenizer(*files, separate_vocabs=True)
    config = _config("marian", tokenizer)
    config.update({"decoder_vocab_size": sizes["target"], "share_encoder_decoder_embeddings": False})
    folder = saved(tmp_path / "stock", tokenizer, config)
    for is_target, texts in enumerate([_ENGLISH, _GERMAN]):
        assert sl.coverage(folder, texts, target=bool(is_target)).round_trip_rate == 1
    task = sl.Translation(folder, PAIRS[1:2], valid=PAIRS[1:2], **LANGUAGES)
    assert decode_texts(task.tokenizer, rows_of(task, "target")) == ["Der Hund schläft im Garten."]
    [source], spelling = rows_of(task, "source"), Spelling(task.tokenizer)
    assert "".join(spelling.of(index, False) for index in source) == "▁The▁dog▁sleeps▁in▁the▁garden.</s>"
    run = sl.train(task, tmp_path / "run", steps=40, lr=1e-2, eval_every=40)
    assert sl.Translator(run.model_dir).translate([PAIRS[1][0]]) == ["Der Hund schläft im Garten."]
    with pytest.raises(sl.InputError, match="one for each side"):
        sl.Denoising(folder, _ENGLISH)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("family", ["gemma3", "gemma4_text", "gemma4"])
def test_gemma_grows_every_table_for_a_template(family, lora, tmp_path):
    tokenizer = tiny_tokenizer(None, pad_token="<pad>")
    text = {"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    if family == "gemma3":
        vision = {
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        config = hf.Gemma3Config(
            text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
        )
    else:
        text |= {"vocab_size_per_layer_input": len(tokenizer), "hidden_size_per_layer_input": 4}
        config = hf.Gemma4TextConfig(**text) if family == "gemma4_text" else hf.Gemma4Config(text_config=text)
    folder = saved(tmp_path / "stock", tokenizer, config, hf.AutoModelForCausalLM)
    task = sl.Chat(folder, counting(), template="chatml", cache=False)
    run = sl.train(task, tmp_path / "run", steps=2, lora=lora)
    ids = torch.tensor([[5, len(tokenizer), len(tokenizer) + 1]])
    reloaded = hf.AutoModelForCausalLM.from_pretrained(run.model_dir)
    torch.testing.assert_close(reloaded(ids).logits, task.model.eval()(ids).logits)
    assert reloaded(ids).logits.shape[-1] == len(tokenizer) + 2


OWN_CODE = """
from transformers import ByT5Tokenizer

class Shouting(ByT5Tokenizer):
    def _tokenize(self, text):
        return super()._tokenize(text.upper())

class Unsavable(Shouting):
    def save_vocabulary(self, *_, **__):
        raise NotImplementedError
"""


def test_a_tokenizer_with_its_own_code_is_saved_or_refused_at_the_start(tmp_path, monkeypatch, said):
    (tmp_path / "own_tokenizers.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own_tokenizers", raising=False)
    own = importlib.import_module("own_tokenizers")
    own.Shouting.register_for_auto_class()  # as loading with trust_remote_code=True does

    def task(tokenizer):
        model = hf.AutoModelForSeq2SeqLM.from_config(_config("t5", tokenizer))
        return sl.Translation(model, PAIRS, tokenizer=tokenizer, **LANGUAGES)

    run = sl.train(task(own.Shouting()), tmp_path / "run", steps=1)
    assert "Shouting has code of its own" in said() and (run.model_dir / "own_tokenizers.py").exists()
    reloaded = own.Shouting.from_pretrained(run.model_dir)
    assert len(sl.Translator(run.model_dir, tokenizer=reloaded).translate(["A dog."], max_new_tokens=2)) == 1
    with pytest.raises(sl.InputError, match="Cannot load a tokenizer"):
        sl.Translator(run.model_dir)
    steps = []
    with pytest.raises(sl.InputError, match="Unsavable cannot be saved"):
        sl.train(task(own.Unsavable()), tmp_path / "other", steps=1, progress=steps.append)
    assert steps == []
