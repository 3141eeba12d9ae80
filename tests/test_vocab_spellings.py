"""A saved tokenizer gives the same ids, and keeps every mark, however a letter was typed."""

import pickle
import unicodedata
from functools import cache

import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_encoders import documents, tokenizer_of
from tiny_models import FAMILIES, LANGUAGES, PAIRS

import seqlab as sl
from seqlab.shards.writing import _tokenizer_digest
from seqlab.text.preparation import prepare_text
from seqlab.vocab.encoding import encode_texts
from seqlab.vocab.json_models import rebuild_json
from seqlab.vocab.languages import resolve_direction

# Two marks, a mark that composes past another, Hangul, Arabic marks out of order, and a Bengali vowel.
TYPED = ["Vie\u0302\u0323t Nam", "Ọ̀yọ́ ẹ̀kọ́", "a\u0331\u0301ɓ", "한국어", "ر\u0651\u064eب", "কোন kʷa"]
EVERY = (*FAMILIES, "pegasus", "bert", "xlm-roberta", "roberta")


def spellings(texts):
    """Each text as typed, composed and decomposed."""
    return [texts, *([unicodedata.normalize(form, text) for text in texts] for form in ("NFC", "NFD"))]


def plainly_reloaded(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return hf.AutoTokenizer.from_pretrained(folder)


def assert_every_spelling_is_whole(plain, extended, texts, family=""):
    trained_on = encode_texts(extended, texts)
    for spelled in spellings(texts):
        assert plain(spelled, verbose=False).input_ids == trained_on
    back, wanted = plain.batch_decode(trained_on, skip_special_tokens=True), map(prepare_text, texts)
    if family == "bert":  # which keeps neither case nor spacing
        back, wanted = (
            [prepare_text(each.replace("Σ", "σ").lower()).replace(" ", "") for each in side]
            for side in (back, wanted)
        )
    assert back == list(wanted)


@pytest.fixture(scope="module")
def stock(tiny_folder):
    def load(family):
        if family in ("bert", "xlm-roberta", "roberta"):
            return tokenizer_of(family)
        return hf.AutoTokenizer.from_pretrained(tiny_folder(family) if family in EVERY else family)

    return cache(load)


@pytest.fixture(scope="module")
def udhr(data):
    files = sorted((data / "scripts" / "udhr").glob("*.txt"))
    assert len(files) == 42
    lines = (" ".join(line.split()) for file in files for line in file.read_text("utf-8").splitlines())
    return [line for line in lines if line]


@pytest.mark.parametrize("family", ["t5", "nllb", "mbart", "m2m100", "marian", "bart", "bert"])
def test_the_42_udhr_texts_in_nfc_and_nfd(family, stock, udhr, tmp_path):
    extended = sl.extend_tokenizer(stock(family), udhr)
    plain = plainly_reloaded(extended, tmp_path)
    differing = [line for line in udhr if len({each for [each] in spellings([line])}) > 1]
    assert len(differing) > 1000

    @settings(max_examples=25)
    @given(st.lists(st.sampled_from(differing), min_size=8, max_size=8))
    def check(lines):
        assert_every_spelling_is_whole(plain, extended, lines, family)

    check()


def test_raw_vietnamese_through_a_saved_t5_small(stock, data, tmp_path):
    lines = [
        " ".join(line.split()) for line in (data / "scripts/udhr/vie.txt").read_text("utf-8").splitlines()
    ]
    assert sum(not unicodedata.is_normalized("NFC", line) for line in lines) > 90
    extended = sl.extend_tokenizer(stock("google-t5/t5-small"), lines)
    hf.T5Config().save_pretrained(tmp_path)
    assert_every_spelling_is_whole(plainly_reloaded(extended, tmp_path), extended, lines)


@pytest.mark.parametrize("family", EVERY)
def test_composition_survives_copies_and_later_extensions(family, stock, tmp_path):
    once = pickle.loads(pickle.dumps(sl.extend_tokenizer(stock(family), TYPED)))
    assert_every_spelling_is_whole(plainly_reloaded(once, tmp_path / "once"), once, TYPED, family)
    twice = sl.extend_tokenizer(tmp_path / "once", ["ɗa x² ɗaɗa"] * 4, subwords=2)
    assert_every_spelling_is_whole(plainly_reloaded(twice, tmp_path / "twice"), twice, TYPED, family)


@pytest.mark.parametrize("family", ["t5", "nllb"])
def test_a_tokenizer_that_composes_its_corpus_already_keeps_its_class(family, stock, tmp_path):
    extended = sl.extend_tokenizer(stock(family), [*PAIRS, "ɓé"])
    assert type(plainly_reloaded(extended, tmp_path)) is type(stock(family))


@pytest.mark.parametrize("family", ["nllb", "mbart", "mbart50"])
def test_a_trained_model_keeps_its_codes_in_both_directions(family, tiny_folder, tmp_path, said):
    source, target = LANGUAGES[family]
    pairs = [("The dog sleeps.", text) for text in TYPED]
    task = sl.Translation(tiny_folder(family), pairs, src_lang=source, tgt_lang=target, trim=True)
    assert "ignores src_lang=" in said()
    folder = sl.train(task, tmp_path, steps=1).model_dir
    plain, own_class = hf.AutoTokenizer.from_pretrained(folder), type(task.tokenizer)
    assert_every_spelling_is_whole(plain, task.tokenizer, TYPED)
    assert resolve_direction(task.model.config, plain, source, target).moses == (family == "nllb")

    back = sl.Translation(folder, [pair[::-1] for pair in pairs], src_lang=target, tgt_lang=source)
    reference = own_class.from_pretrained(folder, src_lang=target, tgt_lang=source)
    wanted = reference(prepare_text(TYPED[1]), text_target="The dog sleeps.")
    assert encode_texts(back.tokenizer, TYPED[1:2]) == [wanted.input_ids]
    assert encode_texts(back.tokenizer, ["The dog sleeps."], target=True) == [wanted.labels]
    assert back.model.generation_config.forced_bos_token_id == (
        None if family == "mbart" else wanted.labels[0]
    )


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "roberta"])
def test_shards_begun_before_tokenizers_composed_are_the_same_job(family, stock, monkeypatch):
    texts = [*documents(3), *TYPED]
    now = sl.extend_tokenizer(stock(family), texts)
    monkeypatch.setitem(rebuild_json.__globals__, "add_composition", lambda _: None)
    before = sl.extend_tokenizer(stock(family), texts)
    assert before.backend_tokenizer.to_str() != now.backend_tokenizer.to_str()
    assert _tokenizer_digest(now) == _tokenizer_digest(before)
