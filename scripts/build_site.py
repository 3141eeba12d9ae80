"""Build the manual in _docs/: the README, docs/, and the notebooks. Fail if a link is broken.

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
from check_links import broken_links
from execnb.nbio import read_nb, write_nb
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor
from nbdev.processors import strip_ansi

import seqlab as sl


def copy_page(source: Path, target: Path) -> None:
    """Copy Markdown, with its heading as the title."""
    heading, body = source.read_text(encoding="utf-8").split("\n", 1)
    title = yaml.safe_dump({"title": heading.removeprefix("# ")})
    target.write_text(f"---\n{title}---\n{with_home_page(body)}", encoding="utf-8")


def with_home_page(text: str) -> str:
    """`text` with its links to the README leading to the site's first page."""
    return re.sub(r"\]\(((?:\.\./)*)README\.md", r"](\1index.md", text)


def copy_notebook(source: Path, target: Path) -> None:
    """Copy a notebook with its code and stored outputs, and without nbdev's directives."""
    processor = NBProcessor(source, [FrontmatterProc, strip_ansi], process=True)
    processor.nb.cells = [cell for cell in processor.nb.cells if cell.source.strip()]
    for cell in processor.nb.cells:
        cell.source = with_home_page(cell.source) if cell.cell_type == "markdown" else cell.source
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


def own_members(thing: Any) -> dict[str, Any]:
    """The members of a class, with those of the private bases that it was split into."""
    kinds = [each for each in getattr(thing, "__mro__", ()) if each is thing or each.__name__[0] == "_"]
    bases = [each for each in kinds if each.__module__ == thing.__module__]
    return {name: value for each in reversed(bases) for name, value in vars(each).items()}


def entry(package: ModuleType, name: str) -> str:
    thing, text = getattr(package, name), f"### {name}\n\n"
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return f"{text}A constant: see [Moving over](docs/moving-over.md).\n"
    chapter = thing.__module__.removeprefix("seqlab.").replace(".", "/")
    text += f"{described(name, thing)}\n[Its notebook](nbs/{chapter}.ipynb)\n"
    for member, value in own_members(thing).items():
        if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)) and value.__doc__:
            text += f"\n#### {name}.{member}\n\n{described(member, value)}"
    return text


def reference() -> str:
    parts = ["---\ntitle: Reference\n---\n"]
    for package in (sl, sl.compat):
        parts += [f"## {package.__name__}\n", *(entry(package, name) for name in package.__all__)]
    return "\n".join(parts)


def linked_from(index: Path, text: str, suffix: str) -> list[str]:
    """The pages at or below the folder of `index` that the tables in `text` link to, in that order."""
    links = re.findall(rf"\]\((\w[\w/-]*\.{suffix})\)", "\n".join(re.findall(r"(?m)^\|.*", text)))
    return [(index.parent / link).as_posix() for link in dict.fromkeys(links)]


def chapters(index: Path) -> list[str]:
    """An index notebook and the notebooks of its folder, in its reading order. It must list them all."""
    listed = linked_from(index, "\n".join(cell.source for cell in read_nb(index).cells), "ipynb")
    present = {path.as_posix() for path in index.parent.glob("**/[!.]*.ipynb") if is_source(path)}
    if missing := present - {index.as_posix(), *listed}:
        sys.exit(f"The table in {index} does not list {', '.join(sorted(missing))}.")
    return [index.as_posix(), *listed]


def is_source(notebook: Path) -> bool:
    return ".ipynb_checkpoints" not in notebook.parts


def settings() -> dict[str, Any]:
    readme, home = Path("README.md"), Path("nbs/index.ipynb")
    pages = linked_from(readme, readme.read_text("utf-8").split("## Manual")[1], "md")
    source = [
        {"section": Path(page).parent.name, "contents": chapters(Path(page))}
        if page.endswith("/index.ipynb")
        else page
        for page in linked_from(home, "\n".join(cell.source for cell in read_nb(home).cells), "ipynb")
    ]
    contents = [
        "index.md",
        {"section": "Tutorials", "contents": chapters(Path("nbs/tutorials/index.ipynb"))},
        {"section": "Manual", "contents": pages},
        "reference.md",
        {"section": "Source", "contents": [home.as_posix(), *source]},
    ]
    sidebar = {"style": "docked", "search": True, "collapse-level": 1, "contents": contents}
    return {
        "project": {"type": "website", "output-dir": "_site"},
        "website": {"title": "seqlab", "sidebar": sidebar},
        # The theme's own font would be fetched from a third party.
        "format": {"html": {"toc": True, "code-overflow": "wrap", "theme": "default"}},
        "from": "markdown+gfm_auto_identifiers",  # the anchors that GitHub gives
    }


def main() -> None:
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto on the PATH. Get it from https://quarto.org or from conda-forge.")
    shutil.rmtree(site := Path("_proc"), ignore_errors=True)
    for notebook in filter(is_source, Path("nbs").rglob("*.ipynb")):
        copy_notebook(notebook, site / notebook)
    shutil.copytree("docs", site / "docs")
    shutil.copy("LICENSE", site)
    for page in (Path("CONTRIBUTING.md"), *Path("docs").glob("*.md")):
        copy_page(page, site / page)
    copy_page(Path("README.md"), site / "index.md")
    (site / "reference.md").write_text(reference(), encoding="utf-8")
    (site / "_quarto.yml").write_text(yaml.safe_dump(settings(), sort_keys=False), encoding="utf-8")
    subprocess.run(["quarto", "render", "--no-execute"], cwd=site, check=True)
    shutil.rmtree("_docs", ignore_errors=True)
    (site / "_site").rename("_docs")
    if broken := broken_links(Path("_docs")):
        sys.exit("\n".join(["These links are broken:", *broken]))
    print("The site is in _docs/, and has no broken link.")


if __name__ == "__main__":
    main()
