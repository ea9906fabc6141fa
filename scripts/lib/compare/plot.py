"""Draws figures against message size as SVG, both axes logarithmic."""

import math
from pathlib import Path
from xml.sax.saxutils import escape

from rows import BASELINE, BTL, OPEN_MPI, OPEN_MPI_ON_UCX, size_name

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 700, 44, 366
# Told apart by dashes as well as by colour.
STYLES = {
    BTL: ("#0072b2", "none", 2.6),
    BASELINE: ("#777777", "9 3 2 3", 1.8),
    OPEN_MPI: ("#d55e00", "7 3", 1.8),
    OPEN_MPI_ON_UCX: ("#009e73", "2 3", 1.8),
}

# Points of (bytes, value). A value of None leaves a gap in the line.
Curve = list[tuple[int, float | None]]


def _text(x: float, y: float, content: str, anchor: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" {extra}>{escape(content)}</text>'


def draw(path: Path, title: str, note: str, unit: str, curves: dict[str, Curve]) -> None:
    points = [point for curve in curves.values() for point in curve]
    values = [value for _, value in points if value is not None]
    low = math.floor(math.log10(min(values)))
    high = max(low + 1, math.ceil(math.log10(max(values))))
    octaves = max(1, math.log2(max(size for size, _ in points)))

    def x(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log2(size) / octaves

    def y(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log10(value) - low) / (high - low)

    small = 'font-size="11"'
    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        _text(WIDTH / 2, 26, title, "middle", 'font-size="16"'),
        _text((LEFT + RIGHT) / 2, HEIGHT - 10, "message size", "middle"),
        _text(RIGHT, HEIGHT - 10, note, "end", small),
        _text(-(TOP + BOTTOM) / 2, 16, unit, "middle", 'transform="rotate(-90)"'),
    ]
    for level in (10.0**decade for decade in range(low, high + 1)):
        parts.append(f'<path d="M{LEFT} {y(level):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(_text(LEFT - 6, y(level) + 4, f"{level:g}", "end"))
    for size in (1 << bits for bits in range(0, int(octaves) + 1, 2)):
        parts.append(f'<path d="M{x(size):.0f} {TOP}V{BOTTOM}" stroke="#eee"/>')
        parts.append(_text(min(x(size), WIDTH - 22), BOTTOM + 18, size_name(size), "middle", small))
    for line, (name, curve) in enumerate(curves.items()):
        colour, dashes, width = STYLES[name]
        stroke = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"'
        steps, pen = "", "M"
        for size, value in curve:
            if value is not None:
                steps += f"{pen}{x(size):.1f},{y(value):.1f}"
                centre = f'cx="{x(size):.1f}" cy="{y(value):.1f}"'
                parts.append(f'<circle {centre} r="2" fill="{colour}"/>')
            pen = "M" if value is None else "L"
        parts.append(f'<path d="{steps}" {stroke}/>')
        parts.append(f'<path d="M{LEFT + 14} {TOP + 16 + 18 * line}h30" {stroke}/>')
        parts.append(_text(LEFT + 52, TOP + 20 + 18 * line, name, "start"))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([opening, *parts, "</svg>\n"]))
