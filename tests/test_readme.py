"""With the real t5-small, the README's example prints what it shows. The manual's links lead somewhere."""

import json
import re
import subprocess
from pathlib import Path

import ipywidgets

import seqlab as sl

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", README, re.MULTILINE | re.DOTALL)


def test_the_example_runs_and_its_widgets_open(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,), (shown,) = blocks("python"), blocks("text")
    assert "steps=150" in example
    names = {}
    short = example.replace("steps=150", "steps=2").replace("valid=dev", "valid=dev, scored_rows=4")
    exec(short, names)  # `make demo` trains and validates for the whole length
    printed = "".join(capsys.readouterr())
    before_training = [line for line in shown.split("Run finished")[0].splitlines() if line != "..."]
    assert before_training and [line for line in before_training if line not in printed] == []
    assert sl.load_run("runs/yo").status == "finished"

    names["tokenizer"] = "google-t5/t5-small"
    calls = re.findall(r"`(sl\.\w+\(.*?\))`", README)
    assert len(calls) == 4
    for call in calls:
        assert isinstance(eval(call, names), ipywidgets.Widget)


def test_the_commands_are_targets_of_the_makefile():
    for target, runs in {"demo": "seqlab demo", "test": "pytest"}.items():
        assert f"make {target}" in README
        assert runs in subprocess.check_output(["make", target, "--dry-run"], cwd=ROOT, text=True)


def prose(page):
    """The Markdown of a page or a notebook, without its blocks of code."""
    text = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"(?ms)^```.*?^```$", "", text)


def test_every_link_in_the_manual_and_the_notebooks_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    notebooks = [path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts]
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *notebooks):
        text = re.sub(r"`[^`\n]*`", "code", prose(page))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.is_file() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []
