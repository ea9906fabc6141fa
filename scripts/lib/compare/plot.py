"""Draws figures against message size as SVG, both axes logarithmic."""
import math
from xml.sax.saxutils import escape

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 700, 44, 366
# Told apart by dashes as well as by colour.
STYLES = [("#0072b2", "none", 2.6), ("#d55e00", "7 3", 1.8), ("#009e73", "2 3", 1.8)]


def size_name(size):
    for unit, name in ((1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size // unit} {name}"
    return f"{size} B"


def draw(path, title, unit, series):
    """`series` maps each contender's name to its (bytes, value) points."""
    sizes, values = zip(*(point for points in series.values() for point in points))
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    octaves = math.log2(max(sizes))

    def x(size):
        return LEFT + (RIGHT - LEFT) * math.log2(size) / octaves

    def y(value):
        return BOTTOM - (BOTTOM - TOP) * (math.log10(value) - low) / (high - low)

    def text(at_x, at_y, content, anchor, extra=""):
        return f'<text x="{at_x:.0f}" y="{at_y:.0f}" text-anchor="{anchor}" {extra}>{escape(content)}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
             text(WIDTH / 2, 26, title, "middle", 'font-size="16"'),
             text((LEFT + RIGHT) / 2, HEIGHT - 10, "message size", "middle"),
             text(-(TOP + BOTTOM) / 2, 16, unit, "middle", 'transform="rotate(-90)"')]
    for decade in range(low, high + 1):
        parts.append(f'<path d="M{LEFT} {y(10 ** decade):.0f}H{RIGHT}" stroke="#ddd"/>')
        parts.append(text(LEFT - 6, y(10 ** decade) + 4, f"{10 ** decade:g}", "end"))
    for size in (1 << bits for bits in range(0, int(octaves) + 1, 2)):
        parts.append(f'<path d="M{x(size):.0f} {TOP}V{BOTTOM}" stroke="#eee"/>')
        parts.append(text(min(x(size), WIDTH - 22), BOTTOM + 18, size_name(size), "middle", 'font-size="11"'))
    for row, ((name, points), (colour, dashes, width)) in enumerate(zip(series.items(), STYLES)):
        stroke = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-dasharray="{dashes}"'
        line = " ".join(f"{x(size):.1f},{y(value):.1f}" for size, value in points)
        parts.append(f'<polyline points="{line}" {stroke}/>')
        parts.append(f'<path d="M{LEFT + 14} {TOP + 16 + 18 * row}h30" {stroke}/>')
        parts.append(text(LEFT + 52, TOP + 20 + 18 * row, name, "start"))
    opening = (f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
               f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">')
    path.write_text("\n".join([opening, *parts, "</svg>\n"]))
