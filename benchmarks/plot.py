"""The speeds of both systems as an SVG, one panel for each kind of work."""

from html import escape

PANEL, ROW, LABELS, TOP = 250, 44, 90, 62
SYSTEMS = {"Shardwright, 2 shards": "#0b7285", "llama.cpp, 2 RPC servers": "#adb5bd"}


def _text(x, y, words, more=""):
    return f'<text x="{x:.0f}" y="{y}" {more}>{escape(words)}</text>'


def _bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="14" fill="{colour}"/>'


def draw(panels):
    """`panels[work][model]` has both speeds."""
    rows = list(next(iter(panels.values())))
    shapes = [_text(8, TOP + ROW * row + 19, name) for row, name in enumerate(rows)]
    for index, (name, colour) in enumerate(SYSTEMS.items()):
        shapes += [_bar(LABELS + PANEL * index, 8, 14, colour), _text(LABELS + PANEL * index + 20, 20, name)]
    for index, (work, speeds) in enumerate(panels.items()):
        left, scale = LABELS + PANEL * index, (PANEL - 55) / max(map(max, speeds.values()))
        shapes.append(_text(left, TOP - 12, f"{work.capitalize()}, tokens/s", 'font-weight="bold"'))
        for row, pair in enumerate(speeds.values()):
            for place, (speed, colour) in enumerate(zip(pair, SYSTEMS.values(), strict=True)):
                y = TOP + ROW * row + 16 * place
                shapes += [
                    _bar(left, y, speed * scale, colour),
                    _text(left + speed * scale + 4, y + 12, f"{speed:.0f}"),
                ]
    size = f'width="{LABELS + PANEL * len(panels)}" height="{TOP + ROW * len(rows)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])
