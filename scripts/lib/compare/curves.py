"""Turns the rows of the plot parts into one plot for each transport, test and placement."""

from pathlib import Path

from figures import Figures
from placement import PROBED, Placement
from plot import Curve, draw
from process import say
from rows import UNITS, Plan, Row


def curves(figures: Figures, placement: Placement, plan: Plan) -> dict[str, Curve]:
    """Each side's median at each size, with None where it has no run in this placement."""
    result: dict[str, Curve] = {}
    for row, sides in plan.items():
        for side in sides:
            result.setdefault(side, []).append((row.size, figures.median(placement, row, side)))
    return result


def draw_plots(figures: Figures, plan: Plan, folder: Path) -> None:
    plots: dict[tuple[str, str], dict[Row, list[str]]] = {}
    for row in plan:
        if row.is_plotted:
            plots.setdefault((row.transport, row.test), {})[row] = plan[row]
    for (transport, test), rows in plots.items():
        folder.mkdir(parents=True, exist_ok=True)
        for placement in PROBED:
            path = folder / f"{transport}-{test}-{placement.name.lower()}.svg"
            counts = [len(figures.values(placement, r, side)) for r in rows for side in rows[r]]
            if not any(counts):
                # A plot left by an earlier comparison would pass for one of this.
                path.unlink(missing_ok=True)
                say(f"no {path.name}: that placement was not seen")
                continue
            direction = "lower" if test == "latency" else "higher"
            title = f"{transport}: {test}, {placement.value} ({direction} is better)"
            note = f"{min(counts)} to {max(counts)} runs a point"
            draw(path, title, note, UNITS[test], curves(figures, placement, rows))
            say(f"{path}: {note}; {counts.count(0)} of {len(counts)} points were not seen")
