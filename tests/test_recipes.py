import json
import re
from pathlib import Path

import pytest
import transformers as hf
from tiny_chat import counting, tiny_model, tiny_tokenizer
from tiny_encoders import config_of, documents, tokenizer_of
from tiny_jobs import assert_identical
from tiny_models import PAIRS
from tiny_tasks import NextToken
from widget_driver import Driver

import seqlab as sl
from seqlab.cli.main import main
from seqlab.experiments.recipes.running import planned_runs
from seqlab.training.config import OPTIONS

RECIPE = """job: translation
model: MODEL
data:
  train: [train.en, train.no]
  test: {source: pairs.tsv, first: 3}
task:
  src_lang: en
  tgt_lang: no
training:
  steps: 2
  lr: 3e-4
evaluation: {max_new_tokens: 3}
"""
CHAT_FROM_A_CONFIG = "job: chat\nmodel: {from_config: MODEL}\ndata: {train: chats.jsonl}"
BRIEF = {"generation": {"max_new_tokens": 3}}


@pytest.fixture(autouse=True)
def recipe(tmp_path, tiny_folder, monkeypatch):
    """A function that writes the recipe with some changes, beside its files and not in the working folder."""
    monkeypatch.chdir(tmp_path)
    (study := tmp_path / "study").mkdir()
    files = {
        "train.en": [english for english, _ in PAIRS],
        "train.no": [other for _, other in PAIRS],
        "pairs.tsv": ["en\tno\tdomain", *("\t".join([*pair, "news"]) for pair in PAIRS)],
        "docs.txt": documents(8),
        "chats.jsonl": [json.dumps({"messages": talk}) for talk in counting(8)],
    }
    for name, lines in files.items():
        (study / name).write_text("\n".join(lines), encoding="utf-8")

    def write(*changes):
        text = RECIPE
        for old, new in zip(changes[::2], changes[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (study / "no.yaml").write_text(text.replace("MODEL", str(tiny_folder("t5"))), encoding="utf-8")
        return "study/no.yaml"

    return write


def test_a_recipe_is_the_same_run_as_the_calls_in_python(recipe, tiny_folder, capsys):
    assert main(["run", recipe(), "--output-dir", "out", "seed=1", "lr=1e-3"]) == 0
    assert "chrF++" in capsys.readouterr().out
    task = sl.Translation(tiny_folder("t5"), PAIRS, src_lang="en", tgt_lang="no")
    run = sl.train(task, "python", steps=2, lr=1e-3, seed=1)
    assert_identical(sl.load_run("out"), run)
    result = sl.load_evaluation("out/evaluations/test")
    assert result.scores == sl.evaluate(run, PAIRS[:3], max_new_tokens=3).scores
    assert (result.test, result.outputs.domain[0]) == ("pairs.tsv", "news")
    again = sl.run_recipe("out/recipe.yaml", output_dir="again")
    assert sl.load_evaluation(again.folder / "evaluations/test").scores == result.scores


def test_the_same_call_resumes_and_evaluates_only_what_has_changed(recipe, said):
    record = sl.run_recipe(recipe()).folder / "evaluations/test/evaluation.json"
    assert record.parents[2] == Path("study/runs/no").absolute()
    written = record.stat().st_ino, record.stat().st_mtime_ns
    sl.run_recipe(recipe())
    assert "All 2 updates are done" in said() and written == (record.stat().st_ino, record.stat().st_mtime_ns)
    sl.run_recipe(recipe(), metrics=["ter"])
    assert "ter" in sl.load_evaluation(record.parent).scores
    before = sl.load_evaluation(record.parent).scores
    assert sl.run_recipe("study/runs/no", steps=3).step == 3 and "Resuming from update 2 of 3" in said()
    assert sl.load_evaluation(record.parent).scores != before


def test_a_sweep_in_turn_and_as_an_array_end_in_the_same_comparison(recipe, capsys):
    path = recipe("3e-4", "[3e-4, 1e-2]")
    comparison = sl.run_recipe(path, output_dir="turn")
    assert comparison.scores.index.tolist() == ["lr=0.0003", "lr=0.01"] and len(comparison.significance) == 3
    assert main(["run", path, "--list", "output_dir=array"]) == 0
    assert capsys.readouterr().out.splitlines()[1] == "1\tarray/lr=0.01"
    for index in ("1", "0"):
        assert not Path("array/comparison.md").exists()
        assert main(["run", path, "--index", index, "--output-dir", "array"]) == 0
    assert Path("array/comparison.tex").read_text() == comparison.to_latex()
    with pytest.raises(sl.InputError, match="are numbered 0 to 1"):
        sl.run_recipe(path, index=2)


def test_a_sweep_without_a_test_set_compares_its_runs(recipe):
    comparison = sl.run_recipe(recipe(), test=None, **{"train.first": [4, 8]}, steps=1)
    assert comparison.scores.index.tolist() == ["first=4", "first=8"]
    assert "training data" in comparison.settings.index


def test_which_lists_are_sweeps(recipe):
    changes = {
        "columns": ["en", "no"],
        "report_to": ["tensorboard"],
        "trim": [True, False],
        "lora": [None, 4],
    }
    changes |= {"generation": [{"num_beams": 2}], "ignore": [["a"], ["a", "b"]]}
    runs = planned_runs(recipe(), changes)
    assert len(runs) == len({each.folder for each in runs}) == 8
    assert runs[0].name == "lora=none,trim=true,generation=num_beams-2,ignore=a"


def test_several_directions_and_named_test_sets(recipe):
    data = """  train:
    en -> no: pairs.tsv
    no -> en: [train.no, train.en]
  tests:
    news:
      en -> no: {source: pairs.tsv, first: 2, references: domain}
      no -> en: {source: pairs.tsv, first: 2}
task:
  prefix: {en -> no: "N: ", no -> en: "E: "}
"""
    run = sl.run_recipe(recipe(RECIPE[RECIPE.index("  train") : RECIPE.index("training")], data))
    there, back = (sl.load_evaluation(run.folder / f"evaluations/news-{way}") for way in ("en-no", "no-en"))
    assert (there.settings["prefix"], there.outputs.references[0]) == ("N: ", [PAIRS[0][1], "news"])
    assert (back.settings["prefix"], back.outputs.references[0]) == ("E: ", [PAIRS[0][0]])
    again = sl.run_recipe(run.folder / "recipe.yaml", output_dir="again")
    assert_identical(run, again)
    assert sl.load_evaluation("again/evaluations/news-en-no").scores == there.scores
    explorer = Driver(sl.OutputExplorer(back))
    explorer.set("Word", "Hund")
    assert "Found in 2 of 16 training examples" in explorer.text


def task_from_files(job, tiny_folder):
    if job == "translation":
        parts = sl.split(sl.read_parallel("study/pairs.tsv", src_lang="en", tgt_lang="no"), valid=3, seed=2)
        options = {"valid": parts["valid"], "src_lang": "en", "tgt_lang": "no", "best_by": "ter", **BRIEF}
        return sl.Translation(tiny_folder("t5"), parts["train"], prefix="no", subwords=5, **options)
    if job == "summarization":
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("bart"))
        return sl.Summarization(model, "study/pairs.tsv", columns=("no", "en"), trim=True)
    if job == "masked_lm":
        tokenizer_of("bert").save_pretrained("words")
        options = {"tokenizer": "words", "mask_shares": (1.0, 0.0, 0.0), "max_length": 32}
        return sl.MaskedLM(config_of("bert"), sl.read_documents("study/docs.txt", leading_id=True), **options)
    if job == "denoising":
        sl.write_tokens(documents(4), "tokens", tokenizer=tiny_folder("t5"))
        options = {
            "objective": "ul2",
            "denoisers": [sl.Denoiser(span=2, mode="<extra_id_r>")],
            "max_length": 32,
        }
        return sl.Denoising(tiny_folder("t5"), [3, "tokens", 1, Path("study/docs.txt")], **options)
    for part in (tokenizer := tiny_tokenizer(), tiny_model(tokenizer)):
        part.save_pretrained("llama")
    if job == "causal_lm":
        blend = [3, Path("study/docs.txt"), 1, sl.read_documents("study/train.no")]
        return sl.CausalLM("llama", blend, split="8,2,0", subwords=5, max_length=32)
    talks = sl.read_conversations("study/chats.jsonl", sample=5, seed=3)
    return sl.Chat("llama", talks, valid="study/chats.jsonl", max_length=64, cache=False, **BRIEF)


TRAINING = {
    "translation": {"schedule": sl.schedule("wsd", lr=1e-2, steps=3, decay=1)},
    "summarization": {"epochs": 1, "groups": {"*encoder*": {"lr": 1e-5}}},
    "masked_lm": {"steps": 2, "clip_norm": None, "seed": 4},
    "denoising": {"steps": 2, "optimizer": "adafactor"},
    "chat": {"steps": 2, "lora": 2},
    "causal_lm": {"steps": 2},
}


@pytest.mark.parametrize("job", TRAINING)
def test_a_runs_own_recipe_makes_it_again_from_any_folder(job, tiny_folder, tmp_path, monkeypatch, said):
    run = sl.train(task_from_files(job, tiny_folder), "first", **TRAINING[job])
    monkeypatch.chdir("study")
    assert_identical(run, sl.run_recipe(run.folder / "recipe.yaml", output_dir=tmp_path / "again"))
    assert (tmp_path / "again/recipe.yaml").is_file() and "What has changed" not in said()


def test_a_runs_recipe_says_what_is_missing_or_has_changed(tiny_folder, said):
    pairs = sl.read_parallel("study/train.en", "study/train.no", src_lang="en", tgt_lang="no")
    task = sl.Translation(tiny_folder("t5"), pairs.select(range(4)), src_lang="en", tgt_lang="no")
    run = sl.train(task, "first", steps=1, schedule=lambda step: 1e-3)
    with pytest.raises(
        sl.InputError, match=r"line \d+: data.train is missing. This corpus was made or changed"
    ):
        sl.run_recipe("first", output_dir="again")
    with pytest.raises(sl.InputError, match=r"training.schedule is missing. It was the Python object"):
        sl.run_recipe("first", output_dir="again", train=pairs)
    assert_identical(
        run, sl.run_recipe("first", output_dir="again", train=PAIRS[:4], schedule=lambda step: 1e-3)
    )
    sl.train(NextToken(), "own", steps=1)
    with pytest.raises(sl.InputError, match="Python class NextToken"):
        sl.run_recipe("own")
    sl.train(sl.Translation(tiny_folder("t5"), pairs, src_lang="en", tgt_lang="no"), "files", steps=1)
    Path("study/train.no").write_text("Ja\n" * 16)
    sl.run_recipe("files", output_dir="changed")
    assert "What has changed: training data" in said()


def test_a_recipe_that_the_user_edited_is_kept(recipe):
    own = sl.run_recipe(recipe(), test=None).folder / "recipe.yaml"
    own.write_text(edited := own.read_text().replace("steps: 2", "steps: 3  # longer"))
    assert sl.run_recipe(own).step == 3
    assert own.read_text() == edited and "steps: 3" in own.with_name("recipe.new.yaml").read_text()


BOMB = "\n".join(f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else '1'] * 9)}]" for n in range(12))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stepz", "line 10: Unknown key in training: 'stepz'. Did you mean 'steps'?"),
        ("training:", "trainig:", "line 9: Unknown key: 'trainig'. Did you mean 'training'?"),
        ("job:", "jbo:", "line 1: Unknown key 'jbo'. Did you mean 'job'?"),
        ("translation", "translate", "line 1: Unknown job 'translate'. Did you mean 'translation'?"),
        ("first", "frist", "line 5: Unknown key in data.test: 'frist'. Did you mean 'first'?"),
        ("  src_lang", "  lr: 1\n  src_lang", "line 7: lr belongs under training."),
        ("  src_lang", "  trim: no\n  src_lang", "line 7: trim must be true or false, not 'no'."),
        ("3e-4", "fast", "line 11: lr must be a number"),
        ("3e-4", "[1e-3, -1]", "line 11: lr must be a number, 0 or more"),
        ("3e-4", "[1e-3, 0.001]", "line 11: The list of lr is empty or repeats"),
        ("steps: 2", "steps: 2\n  steps: 3", "line 11, is not valid YAML: found duplicate key"),
        ("steps: 2", "steps: 2\n  epochs: 3", "line 9: Give steps= or epochs="),
        ("  steps", "\tsteps", "line 10, is not valid YAML"),
        ("max_new_tokens: 3", "metrics: [os.system]", "line 12: Unknown metric 'os.system'"),
        ("max_new_tokens: 3", "num_beams: [1, 4]", "line 12: num_beams must be a whole number"),
        ("max_new_tokens", "custom_generate", "line 12: Unknown key in evaluation"),
        ("max_new_tokens: 3", "trust_remote_code: true", "line 12: A recipe is data"),
        ("steps: 2", "optimizer: torch.optim.SGD", "line 10: Unknown optimizer"),
        ("steps: 2", "lora: {megatron_core: os}", "line 10: megatron_core can load code"),
        ("MODEL", "{from_config: {attn_implementation: a/b}}", "line 2: attn_implementation can name code"),
        (RECIPE, CHAT_FROM_A_CONFIG, "line 2: This job needs a pretrained model"),
        ("MODEL", "!!python/object/apply:print [1]", "line 2: a recipe can hold only text"),
        ("train.no]", "gone.no]", "line 4: There is no file"),
        ("pairs.tsv", "pair.tsv", "Did you mean 'pairs.tsv'?"),
        ("  train: [train.en, train.no]\n", "", "line 3: A recipe must have data.train"),
        ("  tgt_lang: no\n", "", "Give src_lang and tgt_lang under task"),
        ("job:", "version: 2\njob:", "newer seqlab"),
        ("3e-4", "[" * 5000, "nested more than"),
        ("  steps: 2", BOMB, "more than 20,000 values"),
        ("  steps: 2", "# " + "x" * 200_000, "too long for a recipe"),
        (RECIPE, "- a list", "is not a recipe"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_gets_its_line_before_anything_is_trained(recipe, old, new, message):
    with pytest.raises(sl.InputError, match=re.escape(message)):
        sl.run_recipe(recipe(old, new))
    assert not Path("study/runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stepz=1", "Did you mean 'steps'"),
        ("lr=fast", "In the override training.lr"),
        ("lr", "not an override"),
    ],
)
def test_a_wrong_override_is_named(recipe, override, message, capsys):
    assert main(["run", recipe(), override]) == 2
    assert message in capsys.readouterr().err


def test_a_recipe_as_windows_saves_it_is_read_alike_and_every_option_is_a_key(recipe):
    [plain] = planned_runs(path := Path(recipe()), {})
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert planned_runs(path, {})[0].recipe.values == plain.recipe.values
    defaults = {name: sl.train.__kwdefaults__[name] for name in OPTIONS}
    assert planned_runs(path, defaults)[0].recipe.get("training") == defaults


def test_the_recipes_in_the_manual_are_valid():
    manual = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
    whole, *parts = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    for text in [
        whole,
        *(f"job: translation\nmodel: t5\ntraining: {{lr: [1, 2]}}\n{part}" for part in parts),
    ]:
        Path("manual.yaml").write_text(text)
        assert len(planned_runs("manual.yaml", {})) == 2
