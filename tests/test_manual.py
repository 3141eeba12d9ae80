"""Every block of code in the manual runs, a page at a time, as a reader would run it.

The models are tiny, the files are small and each run has two updates. `manual_inputs.py` supplies them.
"""

import ast
import json
import re
import shlex
import shutil
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from huggingface_hub import constants
from manual_inputs import FOLDERS, MODELS, PAGE_FILES, PAGE_VARIABLES, VARIABLES, files, save_model
from markdown_it import MarkdownIt
from ruamel.yaml import YAML
from transformers import GenerationMixin

import seqlab as sl
from seqlab.cli.main import main
from seqlab.training.config import TrainConfig

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

# What cannot run here, by the words that mark it: why, and how far it is checked.
NOT_RUN = {
    "#SBATCH": "It needs SLURM. bash parses the script, and its seqlab commands run in this process.",
    "devices=": "Fresh processes are slow to start. The call runs in one; test_launchers.py starts several.",
    "push_to_hub(": "It needs the Hub. The arguments must fit; test_model_card.py uploads to a stand-in.",
    "from comet": "COMET is another tool, with a large model. A stand-in gives its scores.",
    "pip install": "It would change this environment. Any extra must exist; `make wheel` installs seqlab.",
    "make ": "The targets take minutes, and one runs this test. make prints their commands.",
}


def blocks(page):
    """The line, language and text of each block of code."""
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    return [(t.map[0] + 1, t.info, t.content) for t in tokens if t.type in ("fence", "code_block")]


class Variables(dict):
    """A page's variables, with those that it takes for granted made on first use."""

    def __init__(self, makers):
        self._makers = makers

    def __missing__(self, name):
        return self.setdefault(name, self._makers[name]())


def bash(script, *flags):
    command = ["bash", *flags, "-e", "-o", "pipefail", "-c", script]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_command(line):
    match shlex.split(line, comments=True):
        case ["seqlab", *words] if not {"|", "<", ">", "&&"} & set(words):
            _, *expanded, _ = bash(f"printf '%s\\0' {line}").split("\0")
            try:
                assert main(expanded) == 0, line
            except SystemExit as ended:  # after --help, or a flag that does not exist
                assert not ended.code, line
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        case ["pip", "install", *_]:
            (settings := ConfigParser()).read(ROOT / "settings.ini", encoding="utf-8")
            for extra in ",".join(re.findall(r"\[(.*?)\]", line)).split(","):
                assert not extra or f"{extra}_requirements" in settings["DEFAULT"], line
        case [_, *_]:
            bash(f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"; {line}')


def run_shell(script):
    bash(script, "-n")
    lines = script.replace("\\\n", " ").splitlines()
    if "#SBATCH" in script:
        lines = [line.removeprefix("srun ") for line in lines if line.startswith("srun ")]
        assert lines
    for line in lines:
        run_command(line)


def run_recipe(text, line):
    """A whole recipe is saved under the name in its first comment. A part replaces keys of recipe.yaml."""
    yaml = YAML(typ="safe")
    if "job" in (keys := yaml.load(text)):
        path = Path(named[1] if (named := re.match(r"# (\S+\.yaml)", text)) else "recipe.yaml")
        path.write_text(text, "utf-8")
    else:
        yaml.dump(yaml.load(Path("recipe.yaml")) | {"training": {}} | keys, path := Path(f"line{line}.yaml"))
    sl.run_recipe(path, output_dir=f"runs/line{line}")


def make_folders_read_by(text):
    for folder, make in FOLDERS.items():
        name = rf"{re.escape(folder)}(?![\w-])"
        written = rf"""((train|Panel)\(.+, "|output[_-]dir[=: ]+"?){name}"""
        if re.search(name, text) and not re.search(written, text) and not Path(folder).exists():
            make(folder)


def run_page(page):
    variables = Variables(VARIABLES | PAGE_VARIABLES.get(page.stem, {}))
    for line, language, text in blocks(page):
        try:
            if language != "text":
                make_folders_read_by(text)
            match language:
                case "python":
                    exec(compile("\n" * line + text, str(page), "exec"), variables)
                case "sh" | "bash":
                    run_shell(text)
                case "yaml":
                    run_recipe(text, line)
                case "json":
                    json.loads(text)
                case "jsonl":
                    assert [json.loads(record) for record in text.splitlines()]
                case _:
                    assert language == "text", "Give the block a language. Output and samples are `text`."
        except BaseException as error:
            error.add_note(f"In the block at {page.name}, line {line}")
            raise


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in dict.fromkeys(MODELS.values())}
    for family, folder in folders.items():
        save_model(family, folder)
    return {name: folders[family] for name, family in MODELS.items()}


@pytest.fixture
def desk(models, tmp_path, monkeypatch):
    """A working directory with the models, and the stand-ins that `NOT_RUN` describes."""
    check, generate = TrainConfig.__post_init__, GenerationMixin.generate

    def check_and_shorten(config):
        check(config)
        vars(config).update(steps=2, epochs=None, devices=None, warmup=config.warmup and 1)

    def generate_briefly(model, *inputs, **options):  # a random model never stops by itself
        brief = {"max_new_tokens": 4, "forced_eos_token_id": model.generation_config.eos_token_id}
        return generate(model, *inputs, **options | brief)

    def predict(rows, **_):
        return SimpleNamespace(scores=[len(row["mt"]) / len(row["src"] + row["ref"]) for row in rows])

    comet = SimpleNamespace(
        download_model=str, load_from_checkpoint=lambda _: SimpleNamespace(predict=predict)
    )
    monkeypatch.setitem(sys.modules, "comet", comet)
    monkeypatch.setattr(TrainConfig, "__post_init__", check_and_shorten)
    monkeypatch.setattr(GenerationMixin, "generate", generate_briefly)
    monkeypatch.setattr(sl.Run, "push_to_hub", mock.create_autospec(sl.Run.push_to_hub))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    monkeypatch.setenv("SEQLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    for name, folder in models.items():
        shutil.copytree(folder, name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_page_runs(page, desk):
    for name, text in (files() | PAGE_FILES.get(page.stem, {})).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")
    run_page(page)


@pytest.mark.parametrize(
    "block",
    [
        "python\nsl.train(no_such_task, 'runs/a')",
        "sh\nseqlab demo --no-such-flag",
        "sh\nseqlab audit missing.en missing.yo",
        "sh\nmake no-such-target",
        "sh\npip install '.[no_such_extra]'",
        "sh\n#SBATCH\nsrun seqlab run missing.yaml",
        "yaml\njob: translation\nno_such_key: 1",
        "\nno language",
    ],
)
def test_a_wrong_block_fails(block, desk):
    (page := Path("page.md")).write_text(f"# A page\n\n```{block}\n```\n")
    with pytest.raises(Exception, match=r"In the block at page\.md, line 3"):
        run_page(page)


def test_every_exception_is_still_needed():
    code = "".join(text for page in PAGES for *_, text in blocks(page))
    assert [mark for mark in NOT_RUN if mark not in code] == []


def written_messages():
    """Each text in the source, with `…` for the values that an f-string puts in it."""
    for path in ROOT.glob("seqlab/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_the_quoted_messages_are_those_of_the_source():
    table = (ROOT / "docs/troubleshooting.md").read_text("utf-8").split("## Messages")[1].split("\n## ")[0]
    cells = re.findall(r"(?m)^\| (.+?) \|", table)[1:]
    messages = "\n".join(written_messages())
    assert cells and [cell for cell in cells if cell.strip('"') not in messages] == []
