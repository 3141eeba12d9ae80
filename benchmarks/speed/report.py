"""From the figures of every run to the tables and the chart of the performance page."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from .rows import BY_SOURCE, DEFAULTS, ROWS, SEQLAB, TUNED, Row

Figures = dict[str, Any]
Runs = dict[str, list[Figures]]  # by side

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs/performance.md"
_GENERATED = re.compile(r"(?<=<!-- make bench -->\n).*(?=<!-- end -->)", re.S)
_SIDES = {SEQLAB: "seqlab", TUNED: "tuned", BY_SOURCE: "tuned, by source length", DEFAULTS: "defaults"}


def _rows(table: dict[str, Runs]) -> Iterator[tuple[Row, Runs]]:
    for name, row in ROWS.items():
        if name in table and (row.peers_from or name) in table:
            runs = table[row.peers_from or name] | table[name]
            # Borrowed peers may have been measured at another scale.
            if (
                len({(own[0]["updates"], own[0]["tokens"]) for own in runs.values()}) == 1
                or not row.peers_from
            ):
                yield row, runs


def _whole(figures: Figures) -> float:
    return figures["tokens"] / figures["seconds"]


def _steady(figures: Figures) -> float:
    return figures["steady"]


def _peak(figures: Figures) -> float:
    return figures["peak"]


def _ratio(runs: Runs, peer: str, figure: Callable[[Figures], float]) -> float:
    return median(map(figure, runs[SEQLAB])) / median(map(figure, runs[peer]))


def _markdown(heads: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (heads, ["---"] * len(heads), *lines))


def _ratios(row: Row, runs: Runs) -> list[str]:
    speed, memory = _ratio(runs, TUNED, _whole), _ratio(runs, TUNED, _peak)
    return [
        row.title,
        f"`{row.peer}`",
        f"**{speed:.2f}**",
        f"{row.target:g}" + ", missed" * (speed < row.target),
        f"{_ratio(runs, TUNED, _steady):.2f}",
        f"{_ratio(runs, DEFAULTS, _whole):.2f}",
        f"{memory:.0%}" + f", missed {row.memory_target:.0%}" * (memory > row.memory_target),
    ]


def _details(row: Row, runs: Runs) -> Iterator[list[str]]:
    # Other work on the machine can only lower a measured rate.
    matmul = max(each["matmul"] for own in runs.values() for each in own)
    for side in sorted(row.sides, key=list(_SIDES).index):
        own = runs[side]
        rates, first = [_whole(each) for each in own], own[0]
        steady = median(map(_steady, own))
        if "same" in first:
            quality = f"{min(each['same'] for each in own):.1%} the same"
        else:
            quality = f"{median(each['loss'] for each in own):.2f}"
        work = f"{first['tokens']:,} tokens" + f" in {first['updates']} updates" * bool(first["updates"])
        yield [
            f"{row.title}: {work}" if side == SEQLAB else "",
            _SIDES[side],
            f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
            f"{steady:,.0f}",
            f"{median(map(_peak, own)) / 1e9:.1f}",
            f"{first['operations'] / first['tokens'] * steady / matmul:.0%} of {matmul / 1e9:,.0f}",
            quality,
        ]


def tables(table: dict[str, Runs]) -> str:
    rows = list(_rows(table))
    first = rows[0][1][SEQLAB]
    ratios = ["Job", "Peer", "Times the tuned peer", "Aim", "Steady", "Times its defaults", "Memory"]
    details = ["Job", "Side", "Tokens a second", "Steady", "Peak GB", "Share of GFLOP/s", "Validation loss"]
    return "\n".join(
        [
            _markdown(ratios, [_ratios(*each) for each in rows]),
            f"Measured on {first[0]['machine']}. Medians of {len(first)} runs, and their range:\n",
            _markdown(details, [line for each in rows for line in _details(*each)]),
        ]
    )


def _draw(table: dict[str, Runs], path: Path) -> None:
    from seqlab.display.plots import COLOURS, INK, label, new_plot

    rows = list(_rows(table))[::-1]
    plot, [axes] = new_plot(width=7.5, height=1 + 0.33 * len(rows))
    axes.set_position((0.36, *axes.get_position().bounds[1:2], 0.6, axes.get_position().height))
    for place, (row, runs) in enumerate(rows):
        ratio = _ratio(runs, TUNED, _whole)
        ours, theirs = (sorted(map(_whole, runs[side])) for side in (SEQLAB, TUNED))
        least, most = ours[0] / theirs[-1], ours[-1] / theirs[0]
        axes.barh(place, ratio, 0.6, color=COLOURS[0], xerr=[[ratio - least], [most - ratio]], ecolor=INK)
        axes.plot([row.target] * 2, [place - 0.42, place + 0.42], "-", color=COLOURS[1], linewidth=2)
        axes.text(0.05, place, f"{ratio:.2f}", color="white", va="center", fontsize=9, fontweight="bold")
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), [row.title for row, _ in rows])
    label(
        axes,
        title="seqlab's speed over the tuned peer's",
        x="Whole call, with its spread. Orange marks the aim.",
    )
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(plot.png())


def publish(table: dict[str, Runs], page: Path) -> str:
    """Put the tables on `page` and the chart beside it."""
    if not any(_rows(table)):
        return "No row has both seqlab's figures and its peer's yet."
    text = tables(table)
    page.write_text(_GENERATED.sub(lambda _: text, page.read_text(encoding="utf-8")), encoding="utf-8")
    _draw(table, page.parent / "images/speed.png")
    return text
