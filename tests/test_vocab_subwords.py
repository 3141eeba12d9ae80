import random
import re

import pytest
import torch
import transformers as hf
from tiny_encoders import tokenizer_of
from tiny_models import FAMILIES, LANGUAGES, PAIRS

import seqlab as sl
from seqlab.text.preparation import prepare_text
from seqlab.vocab.codes import language_codes
from seqlab.vocab.encoding import decode_texts, encode_texts
from seqlab.vocab.saving import save_tokenizer

WORDS = ["ɓaɓa", "ŋgɔlɔ", "mɛkɛ", "ẹ́kọ", "kʷaŋa", "ɗuɗu", "zɛɛɓ"]
KNOWN = [english for english, _ in PAIRS]


def sentences(count, seed):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=6)) for _ in range(count)]


def size(tokenizer, texts):
    return sum(map(len, encode_texts(tokenizer, texts, target=True)))


def reloaded(tokenizer, folder):
    save_tokenizer(tokenizer, folder)
    return hf.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", [*FAMILIES, "bert", "xlm-roberta"])
def test_unseen_text_is_shorter_and_whole_after_a_plain_reload(tiny_folder, tmp_path, family):
    stock = sl.extend_tokenizer(tiny_folder(family) if family in FAMILIES else tokenizer_of(family), [])
    letters, unseen = sl.extend_tokenizer(stock, sentences(40, 0)), sentences(10, 1)
    pieces = reloaded(sl.extend_tokenizer(stock, sentences(40, 0), subwords=40), tmp_path)
    assert size(letters, unseen) > 2 * size(pieces, unseen)
    assert decode_texts(pieces, encode_texts(pieces, unseen, target=True)) == unseen
    assert encode_texts(pieces, KNOWN) == encode_texts(stock, KNOWN)
    assert stock.get_vocab().items() <= pieces.get_vocab().items()


@pytest.mark.parametrize("together", [True, False])
def test_a_new_row_starts_from_the_pieces_that_it_replaces(tiny_folder, together):
    folder, texts = tiny_folder("mt5"), sentences(40, 0)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = sl.extend_tokenizer(folder, texts, model=model if together else None, subwords=40)
    sl.Translation(model, [("a", texts[0])], src_lang="en", tgt_lang="x", tokenizer=tokenizer, extend=False)
    [whole], parts = (
        each("ɓaɓa", add_special_tokens=False).input_ids
        for each in (tokenizer, sl.extend_tokenizer(folder, texts))
    )
    for table in (model.shared.weight, model.lm_head.weight):
        torch.testing.assert_close(table[whole], table[parts].mean(dim=0))


@pytest.mark.parametrize(("family", "code"), [("nllb", "bkw_Latn"), ("m2m100", "qaa"), ("mbart50", "bk_CG")])
def test_a_new_code_starts_from_a_related_one(tiny_folder, family, code):
    source, like = LANGUAGES[family]
    options = {"src_lang": source, "tgt_lang": code}
    task = sl.Translation(tiny_folder(family), PAIRS, related={code: like}, **options)
    ids, table = language_codes(task.tokenizer), task.model.get_input_embeddings().weight
    assert torch.equal(table[ids[code]], table[ids[like]])
    with pytest.raises(sl.InputError, match="Unknown related language"):
        sl.Translation(tiny_folder(family), PAIRS, related={code: "zz"}, **options)


def test_validation_gives_its_characters_and_no_subwords(tiny_folder):
    train, valid = [("Hi", text) for text in sentences(20, 0)], [("Hi", "ʒiʒi ʒiʒi ʒiʒi")] * 50
    options = {"src_lang": "en", "tgt_lang": "x", "valid": valid}
    task = sl.Translation(tiny_folder("t5"), train, subwords=40, **options)
    assert [token for token in task.report.tokens_added if "ʒ" in token] == ["ʒ"]
    with pytest.raises(sl.InputError, match="extend=False"):
        sl.Translation(tiny_folder("t5"), train, subwords=40, extend=False, **options)


CORPORA = {
    "yor": ("en", ["mafand-en-yor/train.json"]),
    "ewe": ("fr", ["mafand-fr-ewe/train.tsv"]),
    "bkw": ("en", ["ebible/engwebp.txt", "ebible/bkw.txt"]),
    "nqo": ("en", ["nicolingua-en-nqo/phrases.eng_Latn", "nicolingua-en-nqo/phrases.nqo_Nkoo"]),
}


@pytest.mark.parametrize("language", CORPORA)
def test_t5_small_learns_real_languages_and_leaves_english_alone(data, tmp_path, language):
    source, files = CORPORA[language]
    paths = (data / "translation" / name for name in files)
    rows = sl.read_parallel(*paths, src_lang=source, tgt_lang=language)["translation"]
    texts = [text for row in rows if (text := prepare_text(row[language]))]
    train, unseen = [text for place, text in enumerate(texts) if place % 10], texts[::10]
    stock = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    letters = sl.extend_tokenizer(stock, texts)
    pieces = reloaded(sl.extend_tokenizer(letters, train, subwords=2000), tmp_path)
    assert size(letters, unseen) >= 1.6 * size(pieces, unseen)
    assert pieces.batch_decode(pieces(unseen).input_ids, skip_special_tokens=True) == unseen
    english = (data / "translation/multi30k/val.en").read_text(encoding="utf-8").splitlines()
    kept = [old == new for old, new in zip(stock(english).input_ids, pieces(english).input_ids, strict=True)]
    assert sum(kept) >= 0.95 * len(kept)


def test_byte_level_pieces_are_readable_and_counted_once(tiny_folder, tmp_path, said):
    pairs = [("The dog sleeps.", "tẽtã ẽtãẽ tẽtã")] * 6
    options = {"src_lang": "en", "tgt_lang": "gn", "subwords": 12, "trim": True}
    task = sl.Translation(tiny_folder("bart"), pairs, valid=[("A dog.", "ɓa")], **options)
    card = (sl.train(task, tmp_path, steps=1).model_dir / "README.md").read_text("utf-8")
    added = task.report.tokens_added
    assert "áº½" in added
    for page in (said(), repr(task.report)):
        assert re.findall(r"Added (\d+) tokens", page) == [str(len(added))]
    listed = card.split("## Added tokens")[1].split()[1:-1]
    assert len(listed) == len(added) and {"▁tẽtã", "ẽ", "⟨0xE1⟩⟨0xBA⟩"} & set(listed) >= {"▁tẽtã", "ẽ"}
    assert not any("Ġ" in page or "Ã" in page for page in (said(), repr(task.report), card))


def test_a_task_that_extends_in_steps_gives_one_count(tiny_folder, said):
    task = sl.Denoising(
        tiny_folder("marian"), ["ɓaɓa ɓaɓa ɓaɓa"] * 9, valid=["ɗa"], subwords=2, max_length=32
    )
    assert {"ɓ", "ɗ", "<extra_id_0>"} < set(task.report.tokens_added)
    assert re.findall(r"Added (\d+) token", said()) == [str(len(task.report.tokens_added))]
