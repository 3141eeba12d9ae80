import re
from shutil import copytree

import pytest
from tiny_chat import counting, tiny_chat_task
from tiny_models import PAIRS

import seqlab as sl
from seqlab.metrics.significance import paired_test

ROWS = [
    (f"<b>{english}</b>", "The dog." if row % 4 else "The $cat$ & dog.")
    for row, (english, _) in enumerate(PAIRS)
]


@pytest.fixture(scope="module")
def runs(tiny_folder, tmp_path_factory):
    root, short = tmp_path_factory.mktemp("runs"), {"max_new_tokens": 8}

    def summaries(family, **options):
        return sl.Summarization(tiny_folder(family), ROWS, generation=short, **options)

    def train(name, task, steps=1, lr=1e-5):
        return name, sl.train(task, root / name, steps=steps, lr=lr, eval_every=steps, precision="fp32")

    pairs = {"src_lang": "en", "tgt_lang": "de", "valid": PAIRS[:2], "generation": short}
    return dict(
        [
            train("poor", summaries("t5", valid=ROWS)),
            train("good", summaries("bart", valid=ROWS), steps=25, lr=1e-2),
            train("sampled", summaries("t5", valid=ROWS, scored_rows=5)),
            train("elsewhere", summaries("t5", valid=[ROWS[0], (ROWS[1][0], "Another reference.")])),
            train("unvalidated", summaries("t5")),
            train("translation", sl.Translation(tiny_folder("t5"), PAIRS, **pairs)),
        ]
    )


def test_runs_with_different_tokenizers_are_paired_by_text(runs):
    poor, good = (runs[name].outputs for name in ("poor", "good"))
    assert poor.line.tolist() != good.line.tolist()
    poor, good = poor.sort_values("source"), good.sort_values("source")
    expected = paired_test("mean-rouge", poor.prediction, good.prediction, good.references)
    [test] = sl.compare([runs["poor"].folder, runs["good"]]).significance.itertuples()
    assert (test.run, test.baseline, test.metric, test.rows) == ("good", "poor", "mean-rouge", 16)
    assert (test.difference, test.p_value) == pytest.approx((expected.difference, expected.p_value))
    assert test.difference > 0.5
    assert test.p_value < 0.01


def test_a_mixture_of_runs_is_shown_and_only_those_that_share_rows_are_tested(runs):
    comparison = sl.compare(run.folder for run in runs.values())
    tests = comparison.significance.set_index("run")
    assert tests.rows.to_dict() == {"good": 16, "sampled": 5}
    assert tests.p_value["sampled"] == 1
    assert comparison.scores.index.tolist() == list(runs)
    assert comparison.scores.chrf.notna().tolist() == [False] * 5 + [True]
    assert "same examples: elsewhere, translation." in repr(comparison)
    assert "no validation outputs were stored: unvalidated." in repr(comparison)
    panels = comparison.plot().axes
    assert [axes.get_title("left") for axes in panels[2:]] == ["Validation mean-rouge", "Validation chrF++"]
    assert len({axes.lines[-1].get_color() for axes in panels}) == 1
    alike = sl.compare([runs["sampled"], runs["poor"]]).plot().axes
    assert alike[0].lines[1].get_ydata().tolist() == runs["poor"].history.loss.tolist()


def test_chrf_is_named_wherever_it_is_shown(tiny_folder, tmp_path, said):
    options = {"src_lang": "en", "tgt_lang": "de", "valid": PAIRS[:1], "generation": {"max_new_tokens": 2}}
    run = sl.train(sl.Translation(tiny_folder("t5"), PAIRS, **options), tmp_path / "run", steps=1)
    comparison = sl.compare([run])
    card = (run.model_dir / "README.md").read_text().split("---")[-1]
    for shown in (said(), repr(run), run._repr_html_(), card, repr(comparison), comparison.to_csv()):
        assert "chrF++" in shown and "chrf" not in re.sub(r'src="[^"]*"', "", shown)
    assert "chrf" in run.metrics and "chrf" in comparison.scores


def test_losses_over_different_vocabularies_are_not_set_side_by_side(tiny_folder, tmp_path, runs):
    options = {"src_lang": "en", "tgt_lang": "de", "valid": PAIRS[:2], "scored_rows": 0}
    whole, trimmed = (
        sl.train(
            sl.Translation(tiny_folder("bart"), PAIRS[:2], trim=trim, **options),
            tmp_path / str(trim),
            steps=1,
        )
        for trim in (False, True)
    )
    assert whole.task_description["vocabulary size"] > trimmed.task_description["vocabulary size"]
    comparison = sl.compare([whole, trimmed])
    assert list(comparison.scores) == ["status", "updates", "step", "bits_per_character"]
    assert (
        "different vocabularies" in repr(comparison) and "different vocabularies" in comparison.to_markdown()
    )
    titles = [axes.get_title("left") for axes in comparison.plot().axes]
    assert titles == ["Learning rate", "Validation bits per character"]
    assert {"loss", "train_loss", "accuracy"} < set(sl.compare([runs["poor"], runs["sampled"]]).scores)
    assert "not validated on the same examples" in repr(sl.compare([runs["poor"], runs["elsewhere"]]))
    assert "same examples" not in repr(sl.compare([runs["poor"], runs["sampled"]]))


def test_two_chat_runs_are_tested_on_their_replies(tmp_path):
    options = {"valid": counting(4), "generation": {"max_new_tokens": 4}}
    poor, good = (
        sl.train(tiny_chat_task(**options), tmp_path / name, steps=steps, lr=lr, eval_every=steps)
        for name, steps, lr in [("poor", 1, 1e-6), ("good", 30, 1e-2)]
    )
    comparison = sl.compare([good, poor], baseline="poor")
    [test] = comparison.significance.itertuples()
    assert (test.run, test.metric, test.rows) == ("good", "mean-rouge", 4) and test.difference > 0
    assert "Not tested" not in repr(comparison)


def test_only_the_settings_that_differ_are_listed(runs):
    assert sl.compare([runs["poor"], runs["sampled"]]).settings.to_dict("index") == {
        "scored rows": {"poor": 16, "sampled": 5}
    }
    assert sl.compare([runs["poor"], runs["good"]]).settings.loc["lr"].tolist() == [1e-5, 1e-2]


def test_best_and_worst_outputs_stand_beside_their_references(runs):
    comparison = sl.compare([runs["poor"], runs["good"], runs["unvalidated"]])
    worst, best = comparison.worst(99, run="good"), comparison.best(2)
    assert worst.score.is_monotonic_increasing
    assert worst.score.iloc[0] < worst.score.iloc[-1] == best.score.max()
    assert worst.score.mean() == pytest.approx(runs["good"].metrics["mean-rouge"])
    assert [(row.source, *row.references) for row in worst.sort_values("line").itertuples()] == ROWS
    assert best.run.tolist() == ["poor", "poor", "good", "good"]
    with pytest.raises(sl.InputError, match="no outputs"):
        comparison.worst(run="unvalidated")
    with pytest.raises(sl.InputError, match="Did you mean 'good'"):
        comparison.best(run="god")


def test_names_and_texts_stay_text(runs):
    html = sl.compare({"<i>$\\x$": runs["poor"], "_good": runs["good"]})._repr_html_()
    assert "<i>" not in html
    assert re.search("Worst outputs of <bdi[^>]*>&lt;i&gt;", html)
    assert "&lt;b&gt;Good morning" in html


def test_runs_without_validation_or_updates_can_be_compared(runs, tmp_path):
    begun = copytree(runs["unvalidated"].folder, tmp_path / "unvalidated")
    (begun / "history.jsonl").write_text("")
    comparison = sl.compare([runs["unvalidated"], begun])
    assert comparison.scores.updates.tolist() == [1, 0]
    assert comparison.scores.index[1] == f"{tmp_path.name}/unvalidated"
    assert comparison.significance.empty
    assert len(comparison.plot().axes) == 2
    assert "No setting differs" in comparison._repr_html_()


def test_mistakes_are_named(runs, tmp_path):
    poor = runs["poor"]
    mistakes = {
        "list of runs": str(poor.folder),
        "empty": [],
        "twice": [poor, poor.folder],
        "no run": [tmp_path],
        "not int": [3],
    }
    for message, given in mistakes.items():
        with pytest.raises(sl.InputError, match=message):
            sl.compare(given)
