"""`make docs` fails on each kind of broken link, and on no sound one."""

import runpy
from pathlib import Path

broken_links = runpy.run_path(str(Path(__file__).parents[1] / "scripts/check_links.py"))["broken_links"]


def test_missing_files_and_anchors_are_found(tmp_path):
    (site := tmp_path / "site/docs").mkdir(parents=True)
    (tmp_path / "outside.html").touch()
    (site.parent / "index.html").write_text('<h2 id="é">', "utf-8")
    sound = [
        "#here",
        "../index.html#%C3%A9",
        "/index.html",
        "../",
        "page.html?q=1",
        "https://example.org/x#y",
    ]
    broken = ["#nowhere", "../index.html#here", "other.md", "../../outside.html", "../docs"]
    links = "".join(f'<a href="{link}">' for link in sound + broken)
    (site / "page.html").write_text(f'<p id="here">{links}<img src="lost.png">', "utf-8")
    assert broken_links(site.parent) == [f"docs/page.html: {link}" for link in sorted([*broken, "lost.png"])]
