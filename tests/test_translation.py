import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from datasets import Dataset
from tiny_models import FAMILIES, LANGUAGES, PAIRS
from tiny_tasks import translation

import seqlab as sl

NEW_CODES = {"nllb": "new_Latn", "m2m100": "nc", "mbart": "nl_NS", "mbart50": "nl_NS"}
NEW_LANGUAGE = [("Good morning", "Ẹ káàárọ̀"), ("Thank you", "ɓa aɓa"), ("The dog", "Ḇo")]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_new_letters_and_needs_no_seqlab_afterwards(tiny_folder, tmp_path, family):
    code = NEW_CODES.get(family, "yo")
    task = translation(tiny_folder(family), family, pairs=NEW_LANGUAGE, tgt_lang=code, valid=NEW_LANGUAGE)
    run = sl.train(task, tmp_path, steps=120, lr=1e-2, eval_every=120, precision="fp32")
    sources, targets = map(list, zip(*NEW_LANGUAGE, strict=True))
    assert run.metrics["chrf"] == 100
    assert sl.Translator(run.model_dir).translate(sources, num_beams=2) == targets

    model = hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir)
    tokenizer = hf.AutoTokenizer.from_pretrained(run.model_dir)
    [batch] = task.batches()
    torch.testing.assert_close(model(**batch).logits, task.model(**batch).logits)
    prefix = model.config.seqlab["translation"]["prefix"]
    written = model.generate(
        **tokenizer([prefix + text for text in sources], return_tensors="pt", padding=True)
    )
    assert [text.strip() for text in tokenizer.batch_decode(written, skip_special_tokens=True)] == targets
    if family in NEW_CODES:
        first = written[:, 0 if family == "mbart" else 1].tolist()
        assert set(tokenizer.convert_ids_to_tokens(first)) == {f"__{code}__" if family == "m2m100" else code}


def test_the_report_accounts_for_every_row(tiny_folder, capsys):
    pairs = [
        ("Hello", "ɓa"),
        ("", "Hallo"),
        ("Hello", " \u00a0"),
        ("dog " * 50, "Hund"),
        ("", ""),
        ("Hi", "Hi"),
    ]
    task = translation(tiny_folder("nllb"), "nllb", pairs=pairs, max_length=12, valid=[("a", "b"), ("a", "")])
    report = task.report
    assert (report.read, report.kept, report.truncated, report.tokens_added) == (6, 3, 1, ["ɓ"])
    assert report.dropped == {"empty source": 1, "empty target": 1, "empty source and target": 1}
    assert [row.line for row in report.dropped_rows] == [2, 3, 5]
    assert (report.valid.read, report.valid.kept) == (2, 1)
    said = capsys.readouterr().err
    assert "ɓ" in said
    assert "Truncated the source of 1 example to 12 tokens (line 4)" in said
    [batch] = task.batches()
    assert batch["input_ids"].shape == (3, 12)
    longest = batch["input_ids"][batch["attention_mask"].sum(dim=1).argmax()].tolist()
    assert task.tokenizer.convert_ids_to_tokens([longest[0], longest[-1]]) == ["eng_Latn", "</s>"]


def test_users_text_stays_text_in_the_report(tiny_folder):
    html = translation(tiny_folder("t5"), pairs=[("a", "b"), ("<img src=x>", "")])._repr_html_()
    assert "&lt;img" in html
    assert "<img" not in html


def test_either_spelling_of_a_letter_trains_and_translates_alike(tiny_folder, capsys):
    composed = "Ḇa ẹ́"
    decomposed = unicodedata.normalize("NFD", composed)
    task = translation(tiny_folder("t5"), pairs=[(composed, composed), (decomposed, decomposed)])
    [batch] = task.batches()
    for ids in (batch["input_ids"], batch["labels"]):
        assert torch.equal(ids[0], ids[1])
        assert task.tokenizer.unk_token_id not in ids
    read = []
    task.model.encoder.embed_tokens.register_forward_hook(lambda _, inputs, __: read.append(inputs[0]))
    sl.Translator(task.model, tokenizer=task.tokenizer).translate([composed, decomposed], max_new_tokens=1)
    assert torch.equal(read[0], batch["input_ids"])


@pytest.mark.parametrize(("moses", "expected"), [(None, '"Hi" - you'), (False, "“Hi” — you")])
def test_nllb_punctuation_is_prepared_alike_in_training_and_use(tiny_folder, moses, expected):
    task = translation(tiny_folder("nllb"), "nllb", pairs=[("“Hi” — you", "“Hi” — you")], moses=moses)
    [batch] = task.batches()
    assert task.tokenizer.decode(batch["labels"][0], skip_special_tokens=True) == expected
    assert ("Moses" in repr(task.report)) is (moses is None)
    read = []
    task.model.get_encoder().register_forward_pre_hook(
        lambda _, __, inputs: read.append(inputs["input_ids"]), with_kwargs=True
    )
    sl.Translator(task.model, tokenizer=task.tokenizer).translate(["“Hi” — you"], max_new_tokens=1)
    assert torch.equal(read[0], batch["input_ids"])


def test_without_extension_unknown_tokens_are_counted(tiny_folder):
    task = translation(tiny_folder("t5"), pairs=[("a", "ɓ a ɗ")], extend=False)
    assert task.report.tokens_added == []
    assert "Unknown tokens: 2" in repr(task.report)


def test_columns_name_the_corpus_and_codes_name_the_model(tiny_folder):
    corpus = sl.read_parallel(PAIRS, src_lang="en", tgt_lang="de")
    hub_style = Dataset.from_list([{"translation": {"de": de, "en": en}} for en, de in PAIRS])
    expected = translation(tiny_folder("nllb"), "nllb").describe()["training data"]
    for pairs, columns in [(corpus, ("en", "de")), (corpus, None), (hub_style, ("en", "de"))]:
        task = translation(tiny_folder("nllb"), "nllb", pairs=pairs, columns=columns)
        assert task.describe()["training data"] == expected


def test_a_filtered_corpus_keeps_its_line_numbers(tiny_folder):
    corpus = sl.read_parallel([*PAIRS, ("Alone", "")], src_lang="en", tgt_lang="de").select([16, 3])
    task = translation(tiny_folder("t5"), pairs=corpus)
    assert [row.line for row in task.report.dropped_rows] == [17]
    assert next(task.updates(batch_tokens=99, seed=0, epoch=0)).lines.tolist() == [4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"src_lang": "eng_latn"}, "eng_Latn"),
        ({"tgt_lang": "new_Latn", "extend": False}, "Unknown language code"),
        ({"pairs": [("a", "")]}, "no example to use"),
        ({"valid": [("", "a")]}, "validation corpus has no example"),
        ({"max_length": 2}, "no room for text"),
        ({"max_length": 10**6}, "positions"),
        ({"generation": {"beams": 2}}, "Did you mean 'num_beams'"),
        ({"columns": ("en",)}, "columns"),
    ],
)
def test_bad_tasks_are_refused(tiny_folder, options, message):
    with pytest.raises(sl.InputError, match=message):
        translation(tiny_folder("nllb"), "nllb", **options)


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(sl.InputError, match="Cannot load a model"):
        sl.Translator(tmp_path)


@pytest.fixture(scope="module")
def trained(tiny_folder, tmp_path_factory):
    task = translation(tiny_folder("mbart50"), "mbart50", pairs=PAIRS[:4])
    return sl.train(task, tmp_path_factory.mktemp("trained"), steps=150, lr=1e-2, precision="fp32")


@pytest.mark.parametrize("batch_size", [1, 2, 32])
def test_translations_come_in_input_order_and_blanks_stay_blank(trained, batch_size):
    pairs = [PAIRS[3], ("", ""), PAIRS[1], (" ", ""), PAIRS[2], PAIRS[0]]
    sources, targets = zip(*pairs, strict=True)
    assert sl.Translator(trained.model_dir).translate(sources, batch_size=batch_size) == list(targets)


def test_what_is_cut_or_unread_is_announced(trained, capsys):
    translator = sl.Translator(trained.model_dir)
    assert translator.translate([]) == []
    translator.translate([PAIRS[0][0]])
    assert capsys.readouterr().err == ""
    translator.translate([PAIRS[0][0], "dog " * 3000, "ߒߞߏ"], max_new_tokens=4)
    said = capsys.readouterr().err
    assert "1 text (number 2) had to be truncated to" in said
    assert "1 text (number 3) had characters" in said
    assert "3 texts (number 1, 2, 3) gave output that was cut" in said


@pytest.mark.parametrize(("texts", "message"), [("Hello", "brackets"), (["a", None], "number 2 is NoneType")])
def test_what_is_not_a_list_of_texts_is_refused(trained, texts, message):
    with pytest.raises(sl.InputError, match=message):
        sl.Translator(trained.model_dir).translate(texts)


def test_translators_in_two_directions_share_a_model_and_leave_it_alone(tiny_folder):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("nllb"))
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_folder("nllb"))
    before, codes, fed = (model.generation_config.to_dict(), tokenizer.src_lang), LANGUAGES["nllb"], []
    model.get_decoder().register_forward_pre_hook(
        lambda _, __, inputs: fed.append(int(inputs["input_ids"][0, -1])), with_kwargs=True
    )
    both = [
        sl.Translator(model, tokenizer=tokenizer, src_lang=a, tgt_lang=b) for a, b in (codes, codes[::-1])
    ]
    for translator in both:
        translator.translate(["Hello"], max_new_tokens=2)
    assert tokenizer.convert_ids_to_tokens(fed[1::2]) == ["deu_Latn", "eng_Latn"]
    assert (model.generation_config.to_dict(), tokenizer.src_lang) == before


@pytest.mark.parametrize(
    "letters", ["ɓ", "".join(map(chr, range(0x1200, 0x1240)))], ids=["spare rows", "more"]
)
def test_a_tokenizer_extended_earlier_gets_its_rows_once(tiny_folder, tmp_path, letters):
    folder, options = tiny_folder("t5"), {"pairs": [("a", letters)], "src_lang": "en", "tgt_lang": "am"}
    sl.extend_tokenizer(folder, [letters]).save_pretrained(tmp_path / "tokenizer")
    late = sl.Translation(folder, tokenizer=tmp_path / "tokenizer", **options)
    assert torch.equal(late.model.shared.weight, sl.Translation(folder, **options).model.shared.weight)
    run = sl.train(late, tmp_path / "run", steps=2)
    assert torch.equal(sl.Translation(run.model_dir, **options).model.shared.weight, late.model.shared.weight)


def test_an_extended_model_is_not_used_with_its_stock_tokenizer(tiny_folder, capsys):
    task = translation(tiny_folder("t5"), pairs=[("good", "ɓa")])
    with pytest.raises(sl.InputError, match=r"tokenizer=task\.tokenizer"):
        sl.Translator(task.model)
    sl.Translation(task.model, [("good", "ɓa")], src_lang="en", tgt_lang="ff")
    assert "start afresh" in capsys.readouterr().err


def test_two_tasks_on_one_model_each_save_their_own_direction(tiny_folder, tmp_path, capsys):
    forth = translation(tiny_folder("nllb"), "nllb")
    back = sl.Translation(forth.model, PAIRS, src_lang="deu_Latn", tgt_lang="eng_Latn")
    for task, code in [(forth, "deu_Latn"), (back, "eng_Latn")]:
        assert "another task" not in capsys.readouterr().err
        folder = sl.train(task, tmp_path / code, steps=1).model_dir
        assert hf.AutoConfig.from_pretrained(folder).seqlab["translation"]["tgt_lang"] == code
        forced = hf.GenerationConfig.from_pretrained(folder).forced_bos_token_id
        assert task.tokenizer.convert_ids_to_tokens(forced) == code
    assert "trained through another task" in capsys.readouterr().err


def test_a_model_that_could_not_be_saved_is_refused_before_training(tiny_folder, tmp_path):
    task, rows = translation(tiny_folder("t5")), []
    task.model.generation_config.length_penalty = 2.0
    with pytest.raises(sl.InputError, match="length_penalty"):
        sl.train(task, tmp_path, steps=1, progress=rows.append)
    assert rows == []


def test_values_from_numpy_and_pandas_work(tiny_folder, tmp_path):
    frame = pd.DataFrame(PAIRS, columns=["first", "second"])
    for columns in (frame.columns, (0, 1)):
        task = translation(tiny_folder("t5"), pairs=frame, columns=columns, max_length=np.int64(40))
        assert task.report.kept == len(PAIRS)
    sl.train(task, tmp_path, steps=np.int64(2), lr=np.float32(1e-3), seed=np.int64(1))
    assert len(sl.Translator(tmp_path).translate(frame["first"], max_new_tokens=np.int64(2))) == len(PAIRS)


def test_stock_t5_is_asked_in_the_words_that_it_was_published_with():
    assert sl.Translator("google-t5/t5-small", src_lang="en", tgt_lang="fr").translate(["Thank you."]) == [
        "Je vous remercie."
    ]
    with pytest.raises(sl.InputError, match="stored no languages"):
        sl.Translator("google-t5/t5-small")


def test_truncated_rows_of_joined_corpora_all_count(tiny_folder):
    corpus = sl.read_parallel([("dog " * 30, "Hund " * 30)], src_lang="en", tgt_lang="de")
    assert (
        translation(tiny_folder("bart"), "bart", pairs=corpus.select([0, 0]), max_length=8).report.truncated
        == 2
    )


@pytest.mark.parametrize(("limit", "cut"), [(4, 4), (60, 0)])
def test_validation_counts_the_outputs_that_hit_the_limit(trained, tmp_path, limit, cut):
    options = {"pairs": PAIRS[:4], "valid": PAIRS[:4], "generation": {"max_new_tokens": limit}}
    task = translation(trained.model_dir, "mbart50", **options)
    run = sl.train(task, tmp_path, steps=1, lr=1e-7, precision="fp32")
    assert run.metrics["hit_limit"] == run.outputs["hit_limit"].sum() == cut


def test_a_typed_text_is_not_cut_to_the_length_of_the_references(trained):
    task = translation(trained.model_dir, "mbart50", pairs=PAIRS[:4], valid=[("a", "b")])
    source, target = max(PAIRS[:4], key=lambda pair: len(pair[1]))
    assert len(task.tokenizer(target).input_ids) > task.describe()["generation"]["max_new_tokens"]
    assert task.respond(source) == target


def test_with_no_scored_rows_the_loss_picks_the_model(tiny_folder, tmp_path):
    run = sl.train(translation(tiny_folder("t5"), valid=PAIRS[:2], scored_rows=0), tmp_path, steps=2)
    assert "chrf" not in run.metrics and run.metrics["loss"] == run.validation["loss"].iloc[-1]


def test_a_run_under_the_home_folder_stands_for_its_model_everywhere(trained, monkeypatch):
    monkeypatch.setenv("HOME", str(trained.folder.parent))
    name, (src_lang, tgt_lang) = f"~/{trained.folder.name}", LANGUAGES["mbart50"]
    assert sl.Translator(name).translate([PAIRS[0][0]]) == [PAIRS[0][1]]
    assert sl.Translation(name, PAIRS[:4], src_lang=src_lang, tgt_lang=tgt_lang).report.kept == 4
