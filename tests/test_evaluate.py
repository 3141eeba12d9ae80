import json
import math
import subprocess
import sys
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
import transformers as hf
from markdown_it import MarkdownIt
from sacrebleu.significance import PairedTest
from tiny_chat import chat, counting, tiny_model, tiny_tokenizer
from tiny_encoders import config_of, tokenizer_of
from tiny_jobs import build
from tiny_models import FAMILIES, LANGUAGES, PAIRS

import seqlab as sl
from seqlab.cli.main import main

SOURCES, REFERENCES = map(list, zip(*PAIRS, strict=True))
GOOD = [text.replace("Der", "Ein").replace("en ", "e ") for text in REFERENCES]
POOR = [" ".join(text.split()[:2]) for text in REFERENCES]
BITS = "bits_per_character"


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    options = {"src_lang": "en", "tgt_lang": "de", "generation": {"num_beams": 2, "max_new_tokens": 12}}
    task = sl.Translation(tiny_folder("t5"), PAIRS, valid=PAIRS[:6], **options)
    return sl.train(
        task, tmp_path_factory.mktemp("runs") / "de", steps=20, lr=1e-2, eval_every=20, precision="fp32"
    )


def test_a_run_scores_as_it_did_in_validation_however_it_is_given(run):
    result = sl.evaluate(run.model_dir, PAIRS[:6])
    assert result.scores == pytest.approx(
        {name: run.metrics[name] for name in ("chrf", "bleu", BITS)}, rel=1e-4
    )
    assert result.outputs.prediction.tolist() == run.outputs.sort_values("line").prediction.tolist()
    assert (result.system, result.settings["num_beams"]) == ("de", 2)
    loaded = hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir)
    for system in (run, str(run.folder), loaded):
        assert sl.evaluate(system, PAIRS[:6]).scores == result.scores
    assert (
        sl.evaluate(run, PAIRS[:6], max_new_tokens=1)
        .outputs["flags"]
        .map(lambda own: "hit_limit" in own)
        .all()
    )


def test_an_export_gives_the_same_outputs_and_no_likelihood(run, tmp_path):
    pytest.importorskip("ctranslate2")
    export = sl.Translator(run.model_dir).export(tmp_path / "export")
    own, exported = (sl.evaluate(each, PAIRS[:3], num_beams=1) for each in (run, export))
    assert exported.scores == {name: own.scores[name] for name in ("chrf", "bleu")}


@pytest.mark.parametrize("family", FAMILIES)
def test_bits_are_the_models_own_loss_over_the_characters(family, tiny_folder):
    languages = dict(zip(("src_lang", "tgt_lang"), LANGUAGES[family], strict=True))
    task = sl.Translation(tiny_folder(family), PAIRS[:4], extend=False, **languages)
    [batch] = task.batches(batch_tokens=4000)
    nats = task.model.eval()(**batch).loss.item() * (batch["labels"] != -100).sum().item()
    result = sl.evaluate(tiny_folder(family), PAIRS[:4], max_new_tokens=1, **languages)
    assert result.scores[BITS] == pytest.approx(nats / math.log(2) / len("".join(REFERENCES[:4])), rel=1e-4)


def test_a_tokenizer_that_cannot_spell_the_references_is_reported(run):
    result = sl.evaluate(run, [("Thank you", "ɓa"), PAIRS[0], ("", "Danke")])
    assert ["unknown_in_reference" in own for own in result.outputs["flags"]] == [True, False, False]
    assert "too low to compare" in repr(result) and "leave out 1 example" in repr(result)
    assert "too low to compare" in sl.compare([result]).to_latex()


def test_a_chat_model_is_scored_on_its_last_answer():
    tokenizer = tiny_tokenizer()
    model = tiny_model(tokenizer, "gemma2", final_logit_softcapping=0.1, max_position_embeddings=96)
    talks = [*counting(2), chat("Count to one", "one", "Count to two", "one two")]
    task = sl.Chat(model, talks, tokenizer=tokenizer, loss="last", pack=False, cache=False)
    [batch] = task.batches(batch_tokens=4000)
    nats = model.eval()(**batch).loss.item() * (batch["labels"] != -100).sum().item()
    test = [*talks, chat("one " * 99, "one"), chat("No answer")]
    result = sl.evaluate(model, test, tokenizer=tokenizer, max_new_tokens=3)
    characters = sum(len(talk[-1]["content"]) for talk in talks)
    assert result.scores[BITS] == pytest.approx(nats / math.log(2) / characters, rel=1e-4)
    replies = sl.Responder(model, tokenizer=tokenizer).reply([talk[:-1] for talk in talks], max_new_tokens=3)
    assert result.outputs.prediction.tolist() == [*replies, ""]
    assert "prompt_too_long" in result.outputs["flags"][3] and "Left out 1 example" in repr(result)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_a_masked_model_gets_the_pseudo_likelihood(family):
    tokenizer = tokenizer_of(family)
    task = sl.MaskedLM(config_of(family), SOURCES[:3], tokenizer=tokenizer, extend=False, next_sentence=False)
    bits = 0.0
    for text in SOURCES[:3]:
        ids = tokenizer(text).input_ids
        for place in range(1, len(ids) - 1):
            hidden = torch.tensor([[*ids[:place], tokenizer.mask_token_id, *ids[place + 1 :]]])
            bits -= task.model.eval()(hidden).logits[0, place].log_softmax(-1)[ids[place]].item() / math.log(
                2
            )
    result = sl.evaluate(task.model, SOURCES[:3], tokenizer=tokenizer)
    assert result.scores[BITS] == pytest.approx(bits / len("".join(SOURCES[:3])), rel=1e-4)
    assert "pseudo-bits per character" in repr(result)
    short = sl.evaluate(task.model, SOURCES[:3], tokenizer=tokenizer, max_length=5)
    assert len(sl.compare({"long": result, "short": short}).scores.columns) == 2


def test_a_denoising_model_pays_for_each_token_once(tiny_folder):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("t5"))
    task = sl.Denoising(model, SOURCES, max_length=32)
    torch.nn.init.zeros_(model.decoder.final_layer_norm.weight)  # every token is now equally likely
    texts = [" ".join(SOURCES[:5]), "The"]
    tokens = sum(len(task.tokenizer(text, add_special_tokens=False).input_ids) for text in texts)
    expected = tokens * math.log2(model.config.vocab_size) / len("".join(texts))
    for objective in ("t5", "t5_prefix_lm"):
        options = {"tokenizer": task.tokenizer, "objective": objective, "max_length": 32}
        assert sl.evaluate(model, texts, job="denoising", **options).scores[BITS] == pytest.approx(
            expected, rel=1e-4
        )


@pytest.mark.parametrize("job", ["summarization", "masked_lm", "denoising", "chat", "causal_lm"])
def test_a_run_of_any_job_is_evaluated_saved_and_explored(job, folders, tmp_path):
    run = sl.train(build(job, folders), tmp_path / "run", steps=1)
    test = {"summarization": PAIRS[:3], "chat": counting(3)}.get(job, SOURCES[:3])
    result = sl.evaluate(run.model_dir, test, output_dir=tmp_path / "result")
    low, high = result.intervals[BITS]
    assert (result.job, len(result.outputs)) == (job.replace("_", "-"), 3) and low < result.scores[
        BITS
    ] < high
    assert sl.load_evaluation(tmp_path / "result").outputs.equals(result.outputs)
    assert len(sl.OutputExplorer(result, train=test).outputs) == 3


def test_sacrebleus_command_gives_the_same_scores_on_the_saved_files(tmp_path):
    second = write(tmp_path / "second.de", [text if row % 2 else "" for row, text in enumerate(POOR)])
    test = write(tmp_path / "test.en", SOURCES), write(tmp_path / "test.de", REFERENCES), second
    outputs = write(tmp_path / "out.txt", [normalize("NFD", text) for text in GOOD])
    result = sl.evaluate(outputs, test, output_dir=tmp_path / "saved")
    command = "references.txt references-2.txt -i predictions.txt -m chrf bleu --chrf-word-order 2 -w 8"
    printed = subprocess.check_output(
        [sys.executable, "-m", "sacrebleu", *command.split()], cwd=tmp_path / "saved"
    )
    theirs = {each["name"]: each["score"] for each in json.loads(printed)}
    assert result.scores == pytest.approx({"chrf": theirs["chrF2++"], "bleu": theirs["BLEU"]})
    assert result.outputs.references.map(len).tolist() == [1, 2] * 8
    sl.evaluate(outputs, test[:2], output_dir=tmp_path / "saved")
    assert not (tmp_path / "saved" / "references-2.txt").exists()


def test_scores_intervals_and_tests_agree_with_sacrebleus():
    test, mixed = PAIRS * 8, (GOOD[:2] + POOR[2:]) + POOR * 7
    poor, better = (sl.evaluate(texts, test, metrics=["ter", "plain_chrf"]) for texts in (POOR * 8, mixed))
    metrics = {"chrf": sacrebleu.CHRF(word_order=2), "bleu": sacrebleu.BLEU(), "ter": sacrebleu.TER()}
    for name, metric in (metrics | {"plain_chrf": sacrebleu.CHRF()}).items():
        theirs = metric.corpus_score(mixed, [REFERENCES * 8], n_bootstrap=1000)
        low, high = better.intervals[name]
        assert better.scores[name] == pytest.approx(theirs.score)
        assert (high - low) / 2 == pytest.approx(theirs._ci, rel=0.2)
    assert better.outputs.score[0] == metrics["chrf"].sentence_score(mixed[0], [REFERENCES[0]]).score
    systems = [("poor", POOR * 8), ("good", GOOD[:6] + POOR[6:] + POOR * 7)]
    _, results = PairedTest(systems, {"chrf": metrics["chrf"]}, [REFERENCES * 8], "ar", n_samples=2000)()
    comparison = sl.compare([poor, sl.evaluate(systems[1][1], test)])
    # Six rows differ, and seqlab also counts the two of 64 exchanges that tie with the real gap.
    assert comparison.significance.p_value[0] == pytest.approx(
        results["chrF2++"][1].p_value + 2 / 64, abs=0.02
    )


RECORDS = [
    {
        "en": source,
        "de": reference,
        "other": POOR[row] * (row < 8),
        "domain": "ab"[row % 2],
        "year": 2000 + row,
    }
    for row, (source, reference) in enumerate(PAIRS)
]


@pytest.mark.parametrize("form", ["list", "frame", "csv", "jsonl", "nested", "read", "added"])
def test_any_column_gives_a_breakdown_or_a_further_reference(form, tmp_path, said):
    languages, frame = {"src_lang": "en", "tgt_lang": "de"}, pd.DataFrame(RECORDS)
    frame.to_csv(tmp_path / "test.csv", index=False)
    nested = (
        {**row, "translation": {"en": row.pop("en"), "de": row.pop("de")}} for row in map(dict, RECORDS)
    )
    test = {
        "list": lambda: RECORDS,
        "frame": lambda: frame,
        "csv": lambda: tmp_path / "test.csv",
        "jsonl": lambda: write(tmp_path / "test.jsonl", map(json.dumps, RECORDS)),
        "nested": lambda: write(tmp_path / "test.jsonl", map(json.dumps, nested)),
        "read": lambda: sl.read_parallel(
            tmp_path / "test.csv", **languages, ignore=["other", "domain", "year"]
        ),
        "added": lambda: sl.read_parallel(PAIRS, **languages).map(
            lambda _, row: RECORDS[row], with_indices=True
        ),
    }[form]()
    result = sl.evaluate(POOR, test, references="other", **languages)
    assert result.outputs.score.tolist()[:8] == [100] * 8 and result.outputs.score[8:15].max() < 100
    assert list(result.outputs)[-2:] == ["domain", "year"] and "not using" not in said()
    rows = result.outputs[1::2]
    expected = sl.translation_scores(rows.prediction, rows.references)
    assert result.breakdown("domain").loc["b"].to_dict() == pytest.approx({"rows": 8, **expected})
    assert result.breakdown("year").rows.to_dict()["2000 to 2003"] == 4
    assert result.breakdown().rows.sum() == 16
    assert sl.evaluate(POOR, test, columns=("en", "de", "other"), **languages).scores == result.scores


def test_summaries_take_several_reference_columns():
    rows = [{"text": "Long text", "a": "one two", "b": "one three"}]
    options = {"job": "summarization", "columns": ("text", "a"), "references": ["a", "b"]}
    scores = [
        sl.evaluate(["one two"], rows, **options, combine=how).scores["rouge1"] for how in ("best", "mean")
    ]
    assert scores == [1, 0.75]


def test_examples_without_a_reference_are_counted_and_shift_nothing():
    test = [PAIRS[0], ("Blank", ""), PAIRS[1]]
    for outputs in ([REFERENCES[0], "x", REFERENCES[1]], REFERENCES[:2]):
        result = sl.evaluate(outputs, test)
        assert result.scores["chrf"] == 100 and result.outputs.line.tolist() == [1, 3]
        assert "Left out 1 example" in repr(result)
    flagged = sl.evaluate(["", SOURCES[1], GOOD[2]], PAIRS[:3]).breakdown("flags")
    assert flagged.rows.to_dict() == {"(none)": 1, "copies_source": 1, "empty": 1}


def wer(predictions, references, sources):
    assert set(sources) <= set(SOURCES)
    return np.array([text not in wanted for text, wanted in zip(predictions, references, strict=True)])


def test_a_users_metric_is_scored_tested_and_reloaded_without_its_function(tmp_path):
    metrics = {"wer": wer, "longest": lambda predictions, _: max(map(len, predictions))}
    for name, texts in {"poor": POOR, "good": GOOD}.items():
        sl.evaluate(texts, PAIRS, metrics=metrics, output_dir=tmp_path / name)
    comparison = sl.compare([tmp_path / "poor", tmp_path / "good"])
    wrong = np.mean([text != wanted for text, wanted in zip(GOOD, REFERENCES, strict=True)])
    assert comparison.scores.loc["good", ["wer", "longest"]].tolist() == [wrong, max(map(len, GOOD))]
    assert comparison.significance.metric.tolist() == ["chrf", "bleu", "wer"]
    assert f"**{wrong:.3f} \\[" in comparison.to_markdown() and "longest" in comparison.to_csv()


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_a_users_metric_chooses_the_best_model(lower_is_better, tiny_folder, tmp_path):
    values = iter([0, 5, 9, 1, 7])

    def judge(predictions, references):
        return [next(values)] * len(predictions)

    judge.lower_is_better = lower_is_better
    options = {"src_lang": "en", "tgt_lang": "de", "valid": PAIRS[:2], "generation": {"max_new_tokens": 2}}
    run = sl.train(
        sl.Translation(tiny_folder("t5"), PAIRS, best_by=judge, **options), tmp_path, steps=4, eval_every=1
    )
    assert (run.metrics["step"], run.metrics["judge"]) == ((3, 1) if lower_is_better else (2, 9))
    with pytest.raises(sl.InputError, match="best_by"):
        sl.train(sl.Translation(tiny_folder("t5"), PAIRS, best_by="ter", **options), tmp_path, steps=4)


def test_a_comparison_matches_rows_by_text_and_keeps_test_sets_and_units_apart():
    ours, baseline = sl.evaluate(GOOD[::-1], PAIRS[::-1]), sl.evaluate(POOR, PAIRS)
    others = {
        "chars": sl.evaluate(POOR, PAIRS, tokenize="char"),
        "half": sl.evaluate(REFERENCES[:8], PAIRS[:8]),
    }
    comparison = sl.compare({"ours": ours, "baseline": baseline} | others)
    tests = comparison.significance
    assert tests[["run", "metric"]].values.tolist() == [
        ["ours", "chrf"],
        ["ours", "bleu (tok:13a)"],
        ["chars", "chrf"],
    ]
    assert tests.difference[0] > 0 and tests.p_value.tolist() == [pytest.approx(0, abs=0.002)] * 2 + [1]
    in_order = sl.compare({"baseline": baseline, "ours": sl.evaluate(GOOD, PAIRS)})
    assert in_order.significance.p_value[0] == tests.p_value[0]
    assert comparison.scores["test set"].nunique() == 2 and "**100" not in comparison.to_markdown()
    assert in_order.breakdown().columns.tolist() == ["baseline", "ours"]


def test_bits_of_a_model_that_cannot_spell_the_references_are_not_ranked(run, tiny_folder):
    test, options = [(source, f"{target} ߒߞߏ") for source, target in PAIRS], {"max_new_tokens": 2}
    untrained = sl.evaluate(tiny_folder("t5"), test, src_lang="en", tgt_lang="de", **options)
    comparison = sl.compare({"untrained": untrained, "ours": sl.evaluate(run, test, **options)})
    assert set(comparison.significance.metric) == {"chrf", "bleu"} and comparison.scores[BITS].nunique() == 2
    assert not any("**" in row.split("|")[-2] for row in comparison.to_markdown().splitlines()[2:4])


def test_the_weights_are_as_readable_as_the_other_files(run):
    files = [*run.folder.rglob("*.safetensors"), run.model_dir / "config.json"]
    assert len(files) > 2 and len({file.stat().st_mode for file in files}) == 1


def test_names_stay_text_in_every_table(tmp_path):
    names = ["=1+1|<b>_a_", "[x]\\input{y} 50% & $z$\n#"]
    comparison = sl.compare(
        dict(zip(names, (sl.evaluate(texts, PAIRS) for texts in (POOR, GOOD)), strict=True))
    )
    assert "<b>_a" not in comparison._repr_html_() and "\x1b" not in repr(comparison)
    html = MarkdownIt().enable("table").render(comparison.to_markdown())
    assert html.count("<td") == 6 and "=1+1|&lt;b&gt;_a_" in html and html.count("<strong>") == 2
    assert r"{[}x{]}\textbackslash{}input\{y\} 50\% \& \$z\$" in comparison.to_latex()
    comparison.save(tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv")
    assert table.system[0] == f"'{names[0]}" and table["chrF++"].tolist() == pytest.approx(
        comparison.scores.chrf.tolist()
    )


def test_the_commands_evaluate_and_compare(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"test.en": SOURCES, "test.de": REFERENCES, "good.txt": GOOD}.items():
        write(tmp_path / name, lines[:4])
    assert main(["evaluate", str(run.folder), "test.en", "test.de", "--output-dir", "ours", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scores"] == sl.evaluate(run, PAIRS[:4]).scores
    assert (
        main(["evaluate", "good.txt", "test.en", "test.de", "--output-dir", "theirs", "--by", "length"]) == 0
    )
    assert "By length" in capsys.readouterr().out
    assert main(["compare", "ours", "theirs", "--output", "t.md", "t.tex", "--baseline", "good.txt"]) == 0
    assert "Paired tests" in capsys.readouterr().out and "| de |" in (tmp_path / "t.md").read_text()
    assert main(["compare", "ours", str(run.folder)]) == 2
    assert "runs with runs" in capsys.readouterr().err


def test_mistakes_are_named(run, tiny_folder, tmp_path):
    write(tmp_path / "thesis.txt", ["Mine"])
    (tmp_path / "newer").mkdir()
    write(tmp_path / "newer" / "evaluation.json", ['{"format": 99}'])
    mistakes = {
        "2 outputs, and test set has 16": lambda: sl.evaluate(GOOD[:2], PAIRS),
        "no file gone.txt": lambda: sl.evaluate("gone.txt", PAIRS),
        "num_beams= has no effect": lambda: sl.evaluate(GOOD, PAIRS, num_beams=2),
        "Did you mean 'num_beams'": lambda: sl.evaluate(run, PAIRS, num_beam=2),
        "stem= applies only to rouge1": lambda: sl.evaluate(GOOD, PAIRS, stem=True),
        "Did you mean 'ter'": lambda: sl.evaluate(GOOD, PAIRS, metrics=["TER"]),
        "spm_model=": lambda: sl.evaluate(GOOD, PAIRS, metrics=["spbleu"]),
        "one finite number for each example .16 in all": lambda: sl.evaluate(
            GOOD, PAIRS, metrics=lambda *_: [1]
        ),
        "is already in use": lambda: sl.evaluate(GOOD, PAIRS, metrics={"bleu": wer}),
        "Did you mean 'other'": lambda: sl.evaluate(GOOD, RECORDS, columns=("en", "de", "othr")),
        "Did you mean 'length'": lambda: sl.evaluate(GOOD, PAIRS).breakdown("lenght"),
        "nothing to score": lambda: sl.evaluate(["a"], [("a", "")]),
        "several jobs": lambda: sl.evaluate(tiny_folder("t5"), PAIRS),
        "needs the model": lambda: sl.evaluate(GOOD, SOURCES, job="masked-lm"),
        "not int": lambda: sl.evaluate(3, PAIRS),
        "holds other files": lambda: sl.evaluate(GOOD, PAIRS, output_dir=tmp_path),
        "newer seqlab": lambda: sl.load_evaluation(tmp_path / "newer"),
        "holds no evaluation": lambda: sl.load_evaluation(tmp_path),
        ".md, .tex or .csv": lambda: sl.compare([run]).save(tmp_path / "table.doc"),
    }
    for message, call in mistakes.items():
        with pytest.raises(sl.InputError, match=message):
            call()
