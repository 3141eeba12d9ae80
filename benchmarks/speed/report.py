"""From the figures of every run to the tables and the chart of the performance page."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from .rows import REPLAYED, SEQLAB, TABLES, TUNED, Row

Figures = dict[str, Any]
Runs = dict[str, list[Figures]]  # by side

_TEXTS = {"machine", "fallbacks"}
RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[2] / "docs/performance.md"


def _rows(table: str, found: dict[str, Runs]) -> Iterator[tuple[Row, Runs]]:
    for name, row in TABLES[table].items():
        if name in found and (row.peers_from or name) in found:
            runs = found[row.peers_from or name] | found[name]
            # Borrowed peers may have had other data, or another machine.
            if len({(own[0]["scale"], own[0]["machine"]) for own in runs.values()}) == 1:
                yield row, runs


def _whole(figures: Figures) -> float:
    return figures["tokens"] / figures["seconds"]


def _steady(figures: Figures) -> float:
    return figures["steady"]


def _peak(figures: Figures) -> float:
    return figures["peak"]


def _fastest_peer(runs: Runs, figure: Callable[[Figures], float]) -> str:
    return max(
        (side for side in runs if side.startswith(TUNED)), key=lambda side: median(map(figure, runs[side]))
    )


def _ratio(
    runs: Runs, figure: Callable[[Figures], float], side: str = SEQLAB, peer: str | None = None
) -> float:
    return median(map(figure, runs[side])) / median(map(figure, runs[peer or _fastest_peer(runs, figure)]))


def _markdown(lines: list[dict[str, str]]) -> str:
    rows = [list(lines[0]), ["---"] * len(lines[0]), *(line.values() for line in lines)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def _ratios(table: str, row: Row, runs: Runs, with_aims: bool) -> dict[str, str]:
    """A CPU's aims are for the whole call, and a GPU's for the steady rate."""
    judged = _whole if table == "cpu" else _steady
    speed, memory = _ratio(runs, judged), _ratio(runs, _peak, peer=_fastest_peer(runs, judged))
    cells = {"Job": row.title, "Peer": f"`{row.peer}`"}
    for name, figure in {"Whole call": _whole, "Steady": _steady}.items():
        cells[name] = f"**{speed:.2f}**" if figure is judged else f"{_ratio(runs, figure):.2f}"
    if table == "gpu":
        cells["With `compile=True`"] = f"{_ratio(runs, _steady, REPLAYED):.2f}" if REPLAYED in runs else ""
    cells["Memory"] = f"{memory:.0%}"
    if with_aims:
        cells["Aim"] = f"{row.target:g}" + ", missed" * (speed < row.target)
        cells["Memory aim"] = f"{row.memory_target:.0%}" + ", missed" * (memory > row.memory_target)
    return cells


def _details(row: Row, runs: Runs) -> Iterator[dict[str, str]]:
    # Other work on the machine can only lower a measured rate.
    matmul = max(each["matmul"] for own in runs.values() for each in own)
    for side, own in runs.items():
        if side not in (*row.sides, *row.extra_sides):
            continue
        first, middle = own[0], {name: median(each[name] for each in own) for name in own[0].keys() - _TEXTS}
        work = f"{first['tokens']:,} tokens" + f" in {first['updates']} updates" * bool(first["updates"])
        share = first["operations"] / first["tokens"] * middle["steady"] / matmul
        yield {
            "Job": f"{row.title}: {work}" if side == SEQLAB else "",
            "Side": side + ", which fell back" * bool(first["fallbacks"]),
            "Whole call, s": f"{middle['seconds']:.1f}",
            "Start-up, s": f"{middle['start']:.1f}",
            "Steady tokens per second": f"{middle['steady']:,.0f}",
            "Saving, s": f"{middle['saving']:.1f}" if first["updates"] else "",
            "Peak GB": f"{middle['peak'] / 1e9:.1f}",
            "Share of GFLOP/s": f"{share:.0%} of {matmul / 1e9:,.0f}",
            "Validation loss": f"{middle['same']:.1%} the same"
            if "same" in first
            else f"{middle['loss']:.2f}",
        }


def tables(table: str, rows: list[tuple[Row, Runs]], *, with_aims: bool) -> str:
    """The ratios of all rows, and then the details of those that were measured in the same way."""
    details: dict[str, list[dict[str, str]]] = {}
    for row, runs in rows:
        own = runs[SEQLAB]
        repeats = f"Medians of {len(own)} runs" if len(own) > 1 else "One run of each side"
        details.setdefault(f"Measured on {own[0]['machine']}. {repeats}:", []).extend(_details(row, runs))
    ratios = _markdown([_ratios(table, *each, with_aims) for each in rows])
    return "\n".join([ratios, *(f"{method}\n\n{_markdown(lines)}" for method, lines in details.items())])


def _draw(rows: list[tuple[Row, Runs]], path: Path) -> None:
    from seqlab.display.plots import COLOURS, INK, label, new_plot

    rows = rows[::-1]
    plot, [axes] = new_plot(width=7.5, height=1 + 0.33 * len(rows))
    axes.set_position((0.53, *axes.get_position().bounds[1:2], 0.44, axes.get_position().height))
    for place, (_, runs) in enumerate(rows):
        ratio = _ratio(runs, _whole)
        axes.barh(place, ratio, 0.6, color=COLOURS[0])
        axes.text(0.05, place, f"{ratio:.2f}", color="white", va="center", fontsize=9, fontweight="bold")
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), [row.title for row, _ in rows])
    label(
        axes,
        title="Times the peer's speed",
        x="Whole call. Dotted: the peer.",
    )
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(plot.png())


def publish(table: str, found: dict[str, Runs], page: Path) -> str:
    """Put this device's tables on `page`, and a CPU's chart beside it. The result also has the aims."""
    if not (rows := list(_rows(table, found))):
        return "No row has both seqlab's figures and its peer's yet."
    text = tables(table, rows, with_aims=False)
    place = rf"(?s)(?<=<!-- make bench: {table} -->\n).*?(?=<!-- end -->)"
    page.write_text(re.sub(place, lambda _: text, page.read_text(encoding="utf-8")), encoding="utf-8")
    if table == "cpu":
        _draw(rows, page.parent / "images/speed.png")
    return tables(table, rows, with_aims=True)
