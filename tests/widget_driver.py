"""Works a widget's controls by their labels, and reads what a person would see."""

from html.parser import HTMLParser

import ipywidgets as ipw

HOSTILE = '<img src=x onerror="alert(1)"> $x^$'


class Markup(HTMLParser):
    """The tags of some HTML, and its text without direction marks."""

    def __init__(self, html):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._texts.append(" " * (tag == "br"))

    def handle_endtag(self, tag):
        self._texts.append(" " * (tag in ("div", "td", "th")))

    def handle_data(self, text):
        self._texts.append(text.strip("\u200e\u200f"))

    @property
    def text(self):
        return " ".join("".join(self._texts).split())


def visible_parts(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from visible_parts(child)


class Driver:
    """ipywidgets swallows the errors of callbacks, so each action checks that none is on show."""

    def __init__(self, widget):
        self.widget = widget

    def _parts(self, kind):
        return [part for part in visible_parts(self.widget) if isinstance(part, kind)]

    @property
    def labels(self):
        return [label for part in self._parts(ipw.Widget) if (label := getattr(part, "description", ""))]

    def __getitem__(self, label):
        (found,) = [part for part in self._parts(ipw.Widget) if getattr(part, "description", "") == label]
        return found

    @property
    def markup(self):
        return Markup("".join(part.value for part in self._parts(ipw.HTML)))

    @property
    def text(self):
        return self.markup.text

    @property
    def pictures(self):
        return [bytes(part.value) for part in self._parts(ipw.Image)]

    def _check(self, error):
        alerts = [Markup(part.value).text for part in self._parts(ipw.HTML) if 'role="alert"' in part.value]
        assert [error in alert for alert in alerts] == [True] if error else alerts == [], alerts

    def click(self, label, *, error=""):
        assert not self[label].disabled
        self[label].click()
        self._check(error)

    def box(self, label):
        """The box beside the slider with this `label`."""
        (row,) = [part for part in self._parts(ipw.HBox) if self[label] in part.children]
        return row.children[1]

    def type(self, label, text, *, error=""):
        self.box(label).value = text
        self._check(error)

    def set(self, label, value, *, error=""):
        self[label].value = value
        self._check(error)
