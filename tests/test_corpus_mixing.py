"""Several corpora in one direction, and back-translation."""

import json
import os
import signal
from collections import Counter
from functools import partial

import forked
import pytest
import transformers as hf
from tiny_models import FAMILIES, PAIRS
from tiny_tasks import translation

import seqlab as sl
from seqlab.cli.main import main
from seqlab.errors import InputError
from seqlab.inference import back_translation

CLEAN, EXTRA = (
    PAIRS[:4],
    [(f"{source} {number}", target) for number, (source, target) in enumerate(PAIRS[:5] * 2)],
)


def seen(task, epoch):
    """How often each (corpus, line) is used in an epoch."""
    batches = task.updates(batch_tokens=64, seed=0, epoch=epoch)
    return Counter(
        each for batch in batches for each in zip(batch.groups.tolist(), batch.lines.tolist(), strict=True)
    )


def test_weights_and_epochs_decide_what_an_epoch_uses(tiny_folder):
    corpora = [sl.Corpus(CLEAN, weight=2, name="clean"), sl.Corpus(EXTRA, weight=0.5, tag="<bt>", epochs=2)]
    task = translation(tiny_folder("t5"), pairs=corpora)
    clean, epochs = {("clean", line): 2 for line in range(1, 5)}, [seen(task, epoch) for epoch in range(3)]
    assert [sum(each.values()) for each in epochs] == [13, 13, 8] and epochs[2] == clean
    assert epochs[0] + epochs[1] == Counter(clean) + Counter(clean) + Counter(
        ("bt", line) for line in range(1, 11)
    )
    assert "bt has 10 examples, and an epoch uses 5 of them. That is 38% of the epoch." in repr(task.report)


def test_the_history_has_each_corpus_s_loss_and_share(tiny_folder, tmp_path):
    task = translation(tiny_folder("t5"), pairs=[CLEAN, sl.Corpus(EXTRA, tag="<bt>")])
    history = sl.train(task, tmp_path, epochs=1, batch_tokens=64).history
    assert (history["share_bt"] + history["share_corpus1"]).round(6).eq(1).all()
    for share, batch in zip(history["share_bt"], task.updates(batch_tokens=64, seed=0, epoch=0), strict=True):
        tokens = batch.sides["target"].lengths
        assert share == pytest.approx(tokens[batch.groups == "bt"].sum() / tokens.sum())
    assert history["loss_bt"].notna().any()
    other = translation(tiny_folder("t5"), pairs=[CLEAN, sl.Corpus(EXTRA, tag="<bt>", weight=2)])
    with pytest.raises(InputError, match="corpora"):
        sl.train(other, tmp_path, epochs=1, batch_tokens=64)


@pytest.mark.parametrize("options", [{}, {"subwords": 5, "trim": True}])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tag_is_one_token_that_only_its_corpus_has(tiny_folder, tmp_path, family, options):
    clean = [("a <bt> ɓa", "ɓa ɓa"), *CLEAN]
    task = translation(tiny_folder(family), family, pairs=[clean, sl.Corpus(EXTRA, tag="<bt>")], **options)
    tag, tagged = task.tokenizer.convert_tokens_to_ids("<bt>"), []
    assert "<bt>" in task.report.tokens_added
    for batch in task.updates(batch_tokens=999, seed=0, epoch=0):
        source = batch.sides["source"]
        assert ((source.ids == tag).sum(axis=1) == (batch.groups == "bt")).all()
        tagged += [ids[:length].tolist() for ids, length in zip(source.ids, source.lengths, strict=True)]
    folder = sl.train(task, tmp_path, steps=1).model_dir
    assert hf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<bt>") == tag
    assert sl.Translator(folder, tag="<bt>").reader.read([EXTRA[0][0]])[0].ids in tagged
    assert sl.Translator(folder).reader.read([CLEAN[0][0]])[0].ids in tagged


def test_the_first_corpus_s_tag_is_the_default(tiny_folder, tmp_path):
    corpora = [sl.Corpus(CLEAN, tag="<news>"), sl.Corpus(EXTRA, tag="<bible>")]
    task = translation(tiny_folder("t5"), pairs=corpora, valid=CLEAN, scored_rows=0)
    [batch] = task.validation_batches(batch_tokens=999)
    assert (batch.sides["source"].ids == task.tokenizer.convert_tokens_to_ids("<news>")).sum() == len(CLEAN)
    folder = sl.train(task, tmp_path, steps=1).model_dir
    assert sl.Translator(folder).reader.format.wording["prefix"].endswith(": <news> ")
    with pytest.raises(InputError, match="not trained with the tag"):
        sl.Translator(folder, tag="<web>")


@pytest.mark.parametrize(
    ("corpora", "message"),
    [
        (lambda: [sl.Corpus(CLEAN, tag="bt")], "in brackets"),
        (lambda: [sl.Corpus(CLEAN, tag="</s>")], "already uses"),
        (lambda: [sl.Corpus(CLEAN, weight=0)], "above 0"),
        (lambda: [sl.Corpus(CLEAN, epochs=1)], "Every corpus has epochs="),
        (lambda: [sl.Corpus(CLEAN, name="a"), sl.Corpus(EXTRA, name="a")], "Two corpora"),
        (lambda: [CLEAN, sl.Corpus([("a", "")], name="web")], "training corpus web has no example"),
    ],
)
def test_wrong_corpora_are_refused(tiny_folder, corpora, message):
    with pytest.raises(InputError, match=message):
        translation(tiny_folder("t5"), pairs=corpora())


GERMAN = [german for _, german in CLEAN]


@pytest.fixture(scope="module")
def both_ways(tiny_folder, tmp_path_factory):
    corpus = sl.read_parallel(CLEAN, src_lang="en", tgt_lang="de")
    task = sl.Translation(tiny_folder("t5"), {("en", "de"): corpus, ("de", "en"): corpus}, max_length=60)
    return sl.train(task, tmp_path_factory.mktemp("run"), steps=150, lr=1e-2, precision="fp32").model_dir


def test_back_translation_gives_tagged_pairs_and_counts_what_it_drops(both_ways, tmp_path, said):
    (tmp_path / "mono.txt").write_text("\n".join([*GERMAN, "", "ж", "Haus " * 90]), encoding="utf-8")
    options = {"src_lang": "de", "output_dir": tmp_path / "bt", "num_beams": 2}
    synthetic = sl.back_translate(both_ways, tmp_path / "mono.txt", **options)
    assert synthetic["translation"][:] == [{"en": english, "de": german} for english, german in CLEAN]
    assert "kept 4 of 7 texts" in said() and "Dropped 1: the text is too long" in said()
    dropped = [json.loads(line) for line in (tmp_path / "bt/dropped.jsonl").read_text().splitlines()]
    assert [each["line"] for each in dropped] == [5, 6, 7]

    task = sl.Translation(both_ways, [CLEAN, synthetic], src_lang="en", tgt_lang="de")
    assert task.report.tokens_added == ["<bt>"] and "not using" not in said()
    with pytest.raises(InputError, match="other options"):
        sl.back_translate(both_ways, tmp_path / "mono.txt", **options | {"num_beams": 3})


def test_an_export_back_translates_by_beams_and_by_sampling(both_ways, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLAB_CACHE", str(tmp_path / "cache"))
    export = sl.Translator(both_ways, src_lang="de").export(tmp_path / "fast")
    by_beams = sl.back_translate(export, GERMAN, num_beams=2, tag="")
    assert [row["en"] for row in by_beams["translation"]] == [english for english, _ in CLEAN]
    assert by_beams.column_names == ["translation", "line"]
    sampled = sl.back_translate(export, GERMAN * 10, temperature=2.0)
    assert len({row["en"] for row in sampled["translation"]}) > len(GERMAN)


def _killed_in_the_third_chunk(model, folder):
    back_translation._CHUNK["cpu"] = 3
    calls, translate = iter(range(99)), back_translation._translated

    def dying(*given, **options):
        lines = translate(*given, **options)
        yield next(lines)
        if next(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        yield from lines

    back_translation._translated = dying
    sl.back_translate(model, GERMAN * 4, src_lang="de", output_dir=folder, temperature=2.0)


def test_a_killed_back_translation_continues_to_the_same_result(both_ways, tmp_path, monkeypatch, said):
    monkeypatch.setitem(back_translation._CHUNK, "cpu", 3)
    process = forked.Process(partial(_killed_in_the_third_chunk, both_ways, tmp_path / "killed"))
    assert process.outcome() == -signal.SIGKILL
    resumed, whole = (
        sl.back_translate(both_ways, GERMAN * 4, src_lang="de", output_dir=tmp_path / name, temperature=2.0)
        for name in ("killed", "whole")
    )
    assert "6 of 16 texts are done" in said() and resumed.to_list() == whole.to_list()
    assert len({row["en"] for row in whole["translation"]}) > len(GERMAN)


def test_the_command_back_translates_and_a_recipe_repeats_the_run(both_ways, tmp_path):
    (tmp_path / "mono.txt").write_text("\n".join(GERMAN), encoding="utf-8")
    (tmp_path / "clean.tsv").write_text(
        "".join(f"{en}\t{de}\n" for en, de in [("en", "de"), *CLEAN]), encoding="utf-8"
    )
    flags = ["--src-lang", "de", "--num-beams", "2", "--output-dir", str(tmp_path / "bt")]
    assert main(["back-translate", str(both_ways), str(tmp_path / "mono.txt"), *flags]) == 0
    synthetic = sl.back_translate(both_ways, GERMAN, src_lang="de", num_beams=2, output_dir=tmp_path / "bt")
    corpora = [tmp_path / "clean.tsv", sl.Corpus(synthetic, weight=0.5, epochs=1)]
    run = sl.train(
        sl.Translation(both_ways, corpora, src_lang="en", tgt_lang="de"), tmp_path / "run", epochs=2
    )
    again = sl.run_recipe(run.folder / "recipe.yaml", output_dir=tmp_path / "again")
    assert again.task_description["corpora"]["bt"] == {"weight": 0.5, "tag": "<bt>", "epochs": 1}
    assert again.history["loss"].tolist() == run.history["loss"].tolist()
