import copy
import json
import pickle
import shutil
import subprocess
import sys
from functools import cache
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import FAMILIES, LANGUAGES, PAIRS, normalising

from seqlab.errors import InputError
from seqlab.notices import logger
from seqlab.text.preparation import prepare_text
from seqlab.vocab.coverage import coverage
from seqlab.vocab.embeddings import grow_embeddings
from seqlab.vocab.encoding import decode_texts, encode_texts
from seqlab.vocab.extension import extend_tokenizer
from seqlab.vocab.languages import apply_direction, resolve_direction
from seqlab.vocab.saving import save_tokenizer

NEW_TEXTS = ["ɓa aɓa aɓ ɓ", "Ḇa ẹ́ kʷa", "می\u200cروم", "«sí» “no”", "ทำ 𞤀𞤣 ක්\u200dෂ"]
OLD_TEXTS = [text for pair in PAIRS for text in pair]
NEW_CODES = {
    "nllb": ("new_lang", "bkw_Latn"),
    "m2m100": ("nc", "qaa"),
    "mbart": ("nl_NS", "bk_CG"),
    "mbart50": ("nl_NS", "bk_CG"),
}
tokenizer_of = cache(hf.AutoTokenizer.from_pretrained)


def reloaded(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return hf.AutoTokenizer.from_pretrained(folder)


def plain_round_trip(tokenizer, texts):
    rows = tokenizer(texts, verbose=False).input_ids
    return tokenizer.batch_decode(rows, skip_special_tokens=True)


def state(tokenizer):
    return tokenizer.get_vocab(), tokenizer(NEW_TEXTS + OLD_TEXTS).input_ids


@pytest.fixture
def notices():
    handler = BufferingHandler(100)
    logger.addHandler(handler)
    yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    logger.removeHandler(handler)


@pytest.mark.parametrize("family", FAMILIES)
class TestEveryFamily:
    def test_new_text_comes_back_and_old_ids_stay(self, tiny_folder, family, tmp_path):
        stock = tokenizer_of(tiny_folder(family))
        before = state(stock)
        extended = extend_tokenizer(stock, iter(NEW_TEXTS))
        assert state(stock) == before
        plain, twin = reloaded(extended, tmp_path), pickle.loads(pickle.dumps(extended))
        assert type(extended) is type(twin) is type(stock)
        # Only the generic class keeps the step that composes ẹ́ from three code points.
        assert type(plain) is (hf.PreTrainedTokenizerFast if stock.is_fast else type(stock))
        for tokenizer in (extended, plain, twin, type(stock).from_pretrained(tmp_path)):
            assert plain_round_trip(tokenizer, NEW_TEXTS) == NEW_TEXTS
            assert tokenizer(OLD_TEXTS).input_ids == stock(OLD_TEXTS).input_ids
            assert before[0].items() <= tokenizer.get_vocab().items()
            assert sorted(tokenizer.get_vocab().values()) == list(range(len(tokenizer)))

    def test_what_the_normaliser_mended_is_still_mended(self, tiny_folder, family):
        stock = normalising(tokenizer_of(tiny_folder(family)))
        extended = extend_tokenizer(stock, NEW_TEXTS)
        untidy = ["ﬁne\u00a0dog", "Ｄｏｇ…", "\ufeffa\u200bb\x01", "Tu\u0308r"]
        assert extended(untidy).input_ids == stock([*untidy[:-1], "Tür"]).input_ids
        assert not any(extended.unk_token_id in row for row in encode_texts(extended, untidy))

    def test_either_spelling_of_a_letter_is_learned(self, tiny_folder, family):
        extended = extend_tokenizer(tokenizer_of(tiny_folder(family)), "B\u0331a")
        assert decode_texts(extended, encode_texts(extended, ["B\u0331a", "Ḇa"], target=True)) == ["Ḇa", "Ḇa"]

    def test_nothing_missing_changes_nothing(self, tiny_folder, family, notices):
        stock = tokenizer_of(tiny_folder(family))
        extended = extend_tokenizer(stock, [english for english, _ in PAIRS], languages=LANGUAGES[family])
        assert extended is not stock
        assert state(extended) == state(stock)
        assert notices() == ""

    def test_extending_twice_keeps_the_first_extension(self, tiny_folder, family, tmp_path):
        first_code, second_code = NEW_CODES.get(family, ("x", "y"))
        once = extend_tokenizer(tokenizer_of(tiny_folder(family)), NEW_TEXTS[:3], languages=[first_code])
        twice = extend_tokenizer(reloaded(once, tmp_path), NEW_TEXTS[3:], languages=[first_code, second_code])
        twice = reloaded(twice, tmp_path)
        assert once.get_vocab().items() <= twice.get_vocab().items()
        assert plain_round_trip(twice, NEW_TEXTS) == NEW_TEXTS

    def test_old_logits_are_unchanged(self, tiny_folder, family, tmp_path):
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder(family))
        assert_old_logits_survive(model, tokenizer_of(tiny_folder(family)), tmp_path, tied=family != "mt5")


def assert_old_logits_survive(model, stock, folder, *, tied):
    def logits(model, tokenizer, text):
        batch = tokenizer(text, return_tensors="pt")
        decoder = {"decoder_input_ids": batch.input_ids} if model.config.is_encoder_decoder else {}
        return model(**batch, **decoder).logits

    before = logits(model, stock, "The dog sleeps.")[..., : len(stock)]
    syllables = " ".join(map(chr, range(0xA500, 0xA530)))
    random_state = torch.get_rng_state()
    extended = extend_tokenizer(stock, syllables, model)
    assert torch.equal(torch.get_rng_state(), random_state)
    model.save_pretrained(folder)
    for grown in (model, type(model).from_pretrained(folder)):
        torch.testing.assert_close(logits(grown, extended, "The dog sleeps.")[..., : len(stock)], before)
        assert logits(grown, extended, syllables).shape[-1] == len(extended) == grown.config.vocab_size
        assert (grown.get_input_embeddings().weight is grown.get_output_embeddings().weight) == tied


@pytest.mark.parametrize(
    ("name", "auto_class", "tied"),
    [
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, True),
        ("google/flan-t5-small", hf.AutoModelForSeq2SeqLM, False),
        ("google-bert/bert-base-cased", hf.AutoModelForMaskedLM, True),
    ],
)
def test_old_logits_of_published_models_are_unchanged(name, auto_class, tied, tmp_path):
    assert_old_logits_survive(auto_class.from_pretrained(name), tokenizer_of(name), tmp_path, tied=tied)
    shutil.rmtree(tmp_path)


def test_spare_rows_are_set_by_id():
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=12, d_model=256, d_ff=8, num_layers=1))
    model.shared.weight.data[10:] = 1000
    twin, old = copy.deepcopy(model), model.shared.weight[:10].clone()
    grow_embeddings(model, range(10, 10))
    assert torch.equal(model.shared.weight, twin.shared.weight)

    for each in (model, twin):
        grow_embeddings(each, range(10, 13))
    table = model.shared.weight
    assert len(table) == 13 and torch.equal(table[:10], old) and torch.equal(table, twin.shared.weight)
    noise = (table[10:] - old.mean(0)) / old.std(0)
    assert noise.std(1).tolist() == pytest.approx([0.5] * 3, abs=0.12)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
def test_every_udhr_line_comes_back_after_a_plain_reload(name, data, tmp_path):
    files = sorted((data / "scripts" / "udhr").glob("*.txt"))
    lines = [prepare_text(line) for file in files for line in file.read_text(encoding="utf-8").splitlines()]
    stock = tokenizer_of(name)
    hf.AutoConfig.from_pretrained(name).save_pretrained(tmp_path)
    extended = reloaded(extend_tokenizer(stock, lines), tmp_path)
    assert len(files) == 42
    assert plain_round_trip(extended, lines) == lines
    whole = [line for line, back in zip(lines, plain_round_trip(stock, lines), strict=True) if line == back]
    assert len(whole) > 100 and extended(whole).input_ids == stock(whole).input_ids


@settings(max_examples=12)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0▁")), max_size=20))
@pytest.mark.parametrize("family", ["t5", "nllb", "m2m100"])
def test_any_text_comes_back(tiny_folder, family, texts):
    extended = extend_tokenizer(tokenizer_of(tiny_folder(family)), texts)
    assert decode_texts(extended, encode_texts(extended, texts)) == [prepare_text(text) for text in texts]


PLAIN_USE = """
import json, sys
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
results = []
for folder in sys.argv[1:]:
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    batch = tokenizer("a\\u0253a", return_tensors="pt")
    start = model.generate(**batch, max_new_tokens=3)[0, :2].tolist()
    results.append([batch.input_ids[0].tolist(), start, tokenizer.get_vocab()])
print(json.dumps(results))
"""


def test_new_codes_work_in_a_new_process_without_seqlab(tiny_folder, tmp_path):
    expected = []
    for family, codes in NEW_CODES.items():
        stock = tokenizer_of(tiny_folder(family))
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder(family))
        tokenizer = extend_tokenizer(stock, "aɓa", model, codes)
        assert len(extend_tokenizer(tokenizer, "aɓa", languages=codes)) == len(tokenizer) == len(stock) + 3
        apply_direction(model, tokenizer, resolve_direction(model.config, tokenizer, *codes))
        assert len(reloaded(tokenizer, tmp_path / "by hand" / family)) == len(tokenizer)
        model.save_pretrained(tmp_path / family)
        save_tokenizer(tokenizer, tmp_path / family)
        [source], [labels] = (encode_texts(tokenizer, ["aɓa"], target=target) for target in (False, True))
        place = -1 if family == "mbart" else 0
        assert (source[place], labels[place]) == (len(stock) + 1, len(stock) + 2)
        expected.append((source, labels[place], tokenizer.get_vocab(), family))

    command = [sys.executable, "-c", PLAIN_USE, *(tmp_path / family for family in NEW_CODES)]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    for (source, start, vocab), (*wanted, family) in zip(results, expected, strict=True):
        assert [source, start[family != "mbart"], vocab] == wanted


@pytest.mark.parametrize(
    ("family", "code", "suggestion"),
    [
        ("nllb", "eng_latn", "eng_Latn"),
        ("nllb", "eng-Latn", "eng_Latn"),
        ("nllb", "yo", "yor_Latn"),
        ("mbart50", "de", "de_DE"),
        ("m2m100", "EN", "'en'"),
        ("m2m100", "__en__", "'en'"),
    ],
)
def test_mistaken_codes_are_refused(tiny_folder, family, code, suggestion):
    with pytest.raises(InputError, match=suggestion):
        extend_tokenizer(tokenizer_of(tiny_folder(family)), [], languages=[code])


def test_m2m100_with_a_new_code_keeps_its_ids(tiny_folder):
    stock = tokenizer_of(tiny_folder("m2m100"))
    extended = extend_tokenizer(stock, [], languages=["nc"])
    texts = [*OLD_TEXTS, *(text[::-1] for text in OLD_TEXTS), *NEW_TEXTS, " ﬁne  dog ", ""]
    assert extended(texts).input_ids == stock(texts).input_ids


def test_m2m100_made_from_bare_files_keeps_the_ids_of_its_codes(tiny_folder, tmp_path):
    folder = tiny_folder("m2m100")
    bare = hf.M2M100Tokenizer(str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model"))
    for languages in ([], ["nc"]):
        extended = reloaded(extend_tokenizer(bare, NEW_TEXTS, languages=languages), tmp_path / str(languages))
        assert extended.convert_tokens_to_ids("__zu__") == bare.get_lang_id("zu")
        assert plain_round_trip(extended, NEW_TEXTS) == NEW_TEXTS


def test_a_piece_that_marian_cuts_but_does_not_number_is_added(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder("marian"), tmp_path, dirs_exist_ok=True)
    vocab = tmp_path / "vocab.json"
    piece = max(tokenizer_of(tiny_folder("marian")).tokenize("the dog"), key=len)
    vocab.write_text(vocab.read_text().replace(json.dumps(piece), '"unused"'))
    stock = hf.AutoTokenizer.from_pretrained(tmp_path)
    assert coverage(stock, "the dog").unknown_rate > 0
    assert plain_round_trip(extend_tokenizer(stock, "the dog"), ["the dog"]) == ["the dog"]


def test_marian_with_two_vocabularies_is_refused(tiny_folder):
    files = [str(tiny_folder("marian") / name) for name in ("source.spm", "target.spm", *["vocab.json"] * 2)]
    with pytest.raises(InputError, match="separate vocabulary"):
        extend_tokenizer(hf.MarianTokenizer(*files, separate_vocabs=True), "ɓ")


@pytest.mark.parametrize("family", ["t5", "nllb", "m2m100", "marian"])
def test_tokens_added_by_the_user_keep_working(tiny_folder, family, tmp_path):
    stock = hf.AutoTokenizer.from_pretrained(tiny_folder(family))
    stock.add_tokens(["[verse]"])
    extended = reloaded(extend_tokenizer(stock, NEW_TEXTS), tmp_path)
    assert extended("a [verse] dog").input_ids == stock("a [verse] dog").input_ids
    assert plain_round_trip(extended, NEW_TEXTS) == NEW_TEXTS


@pytest.mark.parametrize("casing", ["cased", "uncased"])
def test_wordpiece_keeps_marks_joiners_and_long_words(casing, tmp_path):
    stock = tokenizer_of(f"google-bert/bert-base-{casing}")
    texts = ["ɗa aɗa aɗ ɗ", "Ẹ káàárọ̀", "می\u200cروم", "ทำน้ำ" * 30]
    hf.BertConfig().save_pretrained(tmp_path)
    extended = reloaded(extend_tokenizer(stock, texts), tmp_path)
    assert plain_round_trip(extended, texts) == [
        text.lower() if casing == "uncased" else text for text in texts
    ]
    old = ["The Dog's naïve, 中文 한국\x01.", "[MASK] two"]
    assert dict(extended(old, old)) == dict(stock(old, old))


def test_wordpiece_keeps_its_class_when_only_pieces_are_added():
    stock = tokenizer_of("google-bert/bert-base-cased")
    extended = extend_tokenizer(stock, "ɗaɗi")
    assert type(extended) is type(stock)
    assert extended.tokenize("ɗaɗi") == ["ɗ", "##a", "##ɗ", "##i"]


def test_byte_tokenizers_need_nothing():
    for stock in (tokenizer_of("FacebookAI/roberta-base"), hf.ByT5Tokenizer()):
        assert state(extend_tokenizer(stock, NEW_TEXTS)) == state(stock)


def test_additions_are_announced_and_numbered_by_code_point(tiny_folder, notices):
    stock = tokenizer_of(tiny_folder("nllb"))
    extended = extend_tokenizer(stock, ["Ḻ D\u0331a\u200cb"], languages=["bkw_Latn"])
    assert extended.convert_ids_to_tokens(range(len(stock), len(extended))) == [
        "Ḏ",
        "Ḻ",
        "\u200c",
        "bkw_Latn",
    ]
    assert "Added 4 tokens to the vocabulary: Ḏ Ḻ ⟨U+200C⟩ bkw_Latn" in notices()
    assert "keeps 1 character that it used to alter" in notices()


def test_a_model_name_cannot_be_resized(tiny_folder):
    with pytest.raises(InputError, match="loaded model"):
        extend_tokenizer(tiny_folder("t5"), "ɓ", model=tiny_folder("t5"))
