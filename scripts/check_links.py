"""Find the links of a built site that lead to no file or to no anchor."""

from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    """The anchors that a page has, and the addresses that it refers to."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.anchors, self.links = {""}, set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.anchors |= {value for name, value in attrs if name == "id"}
        self.links |= {value for name, value in attrs if name in ("href", "src") and value}


def broken_links(site: Path) -> list[str]:
    """Each broken link within `site`, with its page. Links to other sites are not followed."""
    site, broken = site.resolve(), []
    pages = {path: Page(path) for path in sorted(site.rglob("*.html"))}
    for path, page in pages.items():
        for link in sorted(page.links):
            scheme, host, name, _, anchor = map(unquote, urlsplit(link))
            if scheme or host:
                continue
            target = (
                (site if name.startswith("/") else path.parent) / (name or path.name).lstrip("/")
            ).resolve()
            target = target / "index.html" if target.is_dir() else target
            exists = target.is_file() and target.is_relative_to(site)
            if not exists or (target in pages and anchor not in pages[target].anchors):
                broken.append(f"{path.relative_to(site)}: {link}")
    return broken
