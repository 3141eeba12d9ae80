"""Take real screenshots of the five widgets in JupyterLab.

With no argument, write the README's pictures to docs/images. That trains t5-small for some minutes,
or fewer with --resume RUN, a run of the translation tutorial that was stopped before update 100.
With --review FOLDER, write each widget there in both themes with Yoruba, N'Ko and Khmer text, which is
read from the corpora in SEQLAB_DATA.
"""

import argparse
import os
import re
import shutil
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "browser"))

from jupyter_browser import open_notebook  # noqa: E402

DATES = """
import seqlab as sl

data = sl.write_sample("dates")
languages = dict(src_lang="en", tgt_lang="yo")
pairs, dev = (sl.read_parallel(data / f"{s}.en", data / f"{s}.yo", **languages) for s in ("train", "dev"))
options = dict(valid=dev, generation=dict(max_new_tokens=48), **languages)
task = sl.Translation("google-t5/t5-small", pairs.select(range(640)), **options)
"""
TINY_MODEL = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from tiny_models import save_tiny_model
import seqlab as sl

model = save_tiny_model("t5", "model")
"""
COPYING = """
lines = open({file!r}, encoding="utf-8").read().splitlines()
pairs = [(line, line) for line in lines]
options = dict(src_lang="en", tgt_lang="de", max_length=96, generation=dict(max_new_tokens=24))
task = sl.Translation(model, pairs, valid=pairs[:4], **options)
"""
OUTPUTS = """
import random, regex, seqlab as sl

def damaged(text, seed):  # a made-up system, which drops some words and some marks
    chance = random.Random(text + str(seed))
    words = [word for word in text.split() if chance.random() > 0.1 * seed]
    return " ".join(regex.sub(r"\\p{{M}}", "", word) if chance.random() < 0.3 else word for word in words)

pairs = {pairs}
results = [sl.evaluate([damaged(target, seed) for _, target in pairs], pairs) for seed in (1, 2)]
"""
TEXTS = {"yoruba": "udhr/yor.txt", "nko": "extra/nqo.txt", "khmer": "udhr/khm.txt"}


def show(notebook, code):
    """The widget that `code` displays, alone on the page."""
    notebook.clear()
    widget = notebook.run(code).locator(".jupyter-widgets").first
    widget.wait_for()
    return widget


def press(widget, label):
    widget.locator(f"button:text-is({label!r})").click()


def wait_for(widget, text):
    widget.get_by_text(text).first.wait_for(timeout=1_800_000)


def try_model(panel, text):
    panel.get_by_placeholder("A text for the model").fill(text)
    press(panel, "Try")
    panel.get_by_role("columnheader").filter(has_text="Output").nth(1).wait_for(timeout=120_000)


def save(widget, file):
    widget.page.mouse.move(0, 0)
    widget.page.evaluate("document.activeElement.blur()")
    widget.page.wait_for_timeout(700)  # for the last picture to arrive and be decoded
    picture = Image.open(BytesIO(widget.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, optimize=True)
    print(file)


def extended_coverage(notebook, texts):
    explorer = show(notebook, f"sl.CoverageExplorer('google-t5/t5-small', {texts})")
    press(explorer, "Extend")
    wait_for(explorer, "Added")
    return explorer


def compared_schedules(notebook):
    explorer = show(notebook, "sl.ScheduleExplorer()")
    press(explorer, "Pin")
    explorer.get_by_label("Schedule").select_option(label="wsd")
    wait_for(explorer, 'sl.schedule("wsd"')
    return explorer


def explored_outputs(notebook, pairs):
    notebook.run(OUTPUTS.format(pairs=pairs))
    explorer = show(notebook, "sl.OutputExplorer(*results, names=('ours', 'baseline'), train=pairs)")
    explorer.get_by_label("Most often missed").select_option(index=0)
    wait_for(explorer, "Found in")
    return explorer


def for_readme(notebook, folder):
    notebook.run(DATES)
    save(extended_coverage(notebook, "pairs"), folder / "coverage.png")
    save(compared_schedules(notebook), folder / "schedules.png")
    save(show(notebook, "sl.BatchViewer(task)"), folder / "batches.png")
    dates = "[tuple(pair.values()) for pair in dev['translation']]"
    save(explored_outputs(notebook, dates), folder / "outputs.png")
    panel = show(notebook, "panel = sl.TrainingPanel(task, 'runs/dates'); panel.start(); panel")
    wait_for(panel, re.compile(r"Sample outputs at update 1\d\d"))
    try_model(panel, "Friday, March 8, 2024")
    save(panel, folder / "training.png")


def for_review(notebook, folder, corpora):
    def save_both(widget, name):
        for theme in ("light", "dark"):
            notebook.set_theme(theme)
            save(widget, folder / f"{name}-{theme}.png")

    notebook.run(TINY_MODEL)
    save_both(compared_schedules(notebook), "schedules")
    for language, name in TEXTS.items():
        file = corpora / "scripts" / name
        notebook.run(COPYING.format(file=str(file)))
        save_both(extended_coverage(notebook, "lines"), f"coverage-{language}")
        save_both(show(notebook, "sl.BatchViewer(task)"), f"batches-{language}")
        save_both(explored_outputs(notebook, "pairs"), f"outputs-{language}")
        panel = show(notebook, f"sl.TrainingPanel(task, 'runs/{language}', steps=60, lr=0.01)")
        press(panel, "Start")
        wait_for(panel, "finished")
        try_model(panel, file.read_text(encoding="utf-8").splitlines()[0])
        save_both(panel, f"training-{language}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--review", type=Path, metavar="FOLDER")
    parser.add_argument("--resume", type=Path, metavar="RUN")
    arguments = parser.parse_args()
    review = arguments.review
    if review and not os.environ.get("SEQLAB_DATA"):
        parser.error("--review needs SEQLAB_DATA, the folder of test corpora")
    folder = review or ROOT / "docs" / "images"
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch, open_notebook(scratch, width=1120, height=2200) as notebook:
        if review:
            for_review(notebook, folder, Path(os.environ["SEQLAB_DATA"]).resolve())
        else:
            if arguments.resume:
                shutil.copytree(arguments.resume, Path(scratch, "runs", "dates"))
            for_readme(notebook, folder)


if __name__ == "__main__":
    main()
