"""Build the manual in _docs/: the README, docs/, and the notebooks as nbdev prepares them for Quarto.

`nbdev_docs` is not used, because it would overwrite the README and run every cell that has an import.
"""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml
from execnb.nbio import write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import strip_ansi

import seqlab as sl

TUTORIALS = ("translation", "summarization", "masked_lm", "denoising", "chat", "study", "new_job")


def copy_page(source: Path, target: Path) -> None:
    """Copy Markdown, with its links to notebooks following them out of nbs/, and its heading as the title."""
    heading, body = source.read_text(encoding="utf-8").split("\n", 1)
    body = body.replace("](nbs/tutorials)", f"](tutorials/{TUTORIALS[0]}.ipynb)")
    body = re.sub(r"\]\((\.\./)?nbs/", r"](\1", body)
    title = yaml.safe_dump({"title": heading.removeprefix("# ")})
    target.write_text(f"---\n{title}---\n{body}", encoding="utf-8")


def copy_notebook(source: Path, target: Path) -> None:
    """Copy a notebook with its code and stored outputs, and without nbdev's directives."""
    processor = NBProcessor(source, [FrontmatterProc, strip_ansi], process=True)
    processor.nb.cells = [cell for cell in processor.nb.cells if cell.source.strip()]
    target.parent.mkdir(parents=True, exist_ok=True)
    write_nb(processor.nb, target)


def call_form(name: str, function: Any) -> str:
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return f"```python\n{name}{inspect.Signature(parameters)}\n```\n"


def described(name: str, thing: Any) -> str:
    form = "" if isinstance(thing, property) or thing is sl.InputError else call_form(name, thing)
    summary, _, details = (inspect.getdoc(thing) or "").partition("\n\n")
    return f"{form}\n{summary}\n" + (f"\n```text\n{details}\n```\n" if details else "")


def entry(package: ModuleType, name: str) -> str:
    thing, text = getattr(package, name), f"### {name}\n\n"
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return f"{text}A constant: see [Moving over](docs/moving-over.md).\n"
    chapter = thing.__module__.removeprefix("seqlab.").replace(".", "/")
    text += f"{described(name, thing)}\n[Its notebook]({chapter}.ipynb)\n"
    members = vars(thing).items() if inspect.isclass(thing) else ()
    for member, value in members:
        if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            text += f"\n#### {name}.{member}\n\n{described(member, value)}"
    return text


def reference() -> str:
    parts = ["---\ntitle: Reference\n---\n"]
    for package in (sl, sl.compat):
        parts += [f"## {package.__name__}\n", *(entry(package, name) for name in package.__all__)]
    return "\n".join(parts)


def settings(site: Path) -> dict[str, Any]:
    def notebooks(pattern: str) -> list[str]:
        return sorted(path.relative_to(site).as_posix() for path in site.glob(pattern))

    pages = re.findall(r"\]\((docs/[\w-]+\.md)\)", Path("README.md").read_text("utf-8").split("## Manual")[1])
    packages = sorted({path.relative_to(site).parts[0] for path in site.glob("*/**/*.ipynb")} - {"tutorials"})
    source = [{"section": name, "contents": notebooks(f"{name}/**/*.ipynb")} for name in packages]
    contents = [
        "index.md",
        {"section": "Tutorials", "contents": [f"tutorials/{name}.ipynb" for name in TUTORIALS]},
        {"section": "Manual", "contents": pages},
        "reference.md",
        {"section": "Source", "contents": ["CONTRIBUTING.md", *notebooks("*.ipynb"), *source]},
    ]
    sidebar = {"style": "docked", "search": True, "collapse-level": 1, "contents": contents}
    return {
        "project": {"type": "website", "output-dir": "_site"},
        "website": {"title": "seqlab", "sidebar": sidebar},
        # The theme's own font would be fetched from a third party.
        "format": {"html": {"toc": True, "code-overflow": "wrap", "theme": "default"}},
    }


def main() -> None:
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto on the PATH. Get it from https://quarto.org or from conda-forge.")
    shutil.rmtree(site := Path("_proc"), ignore_errors=True)
    for notebook in Path("nbs").rglob("*.ipynb"):
        if ".ipynb_checkpoints" not in notebook.parts:
            copy_notebook(notebook, site / notebook.relative_to("nbs"))
    shutil.copytree("docs", site / "docs")
    shutil.copy("LICENSE", site)
    for page in (Path("CONTRIBUTING.md"), *Path("docs").glob("*.md")):
        copy_page(page, site / page)
    copy_page(Path("README.md"), site / "index.md")
    (site / "reference.md").write_text(reference(), encoding="utf-8")
    (site / "_quarto.yml").write_text(yaml.safe_dump(settings(site), sort_keys=False), encoding="utf-8")
    subprocess.run(["quarto", "render", "--no-execute"], cwd=site, check=True)
    shutil.rmtree("_docs", ignore_errors=True)
    (site / "_site").rename("_docs")


if __name__ == "__main__":
    main()
