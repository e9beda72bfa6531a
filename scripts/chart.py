"""Draws start.svg from the first table in docs/reference/performance.md: `python3 scripts/chart.py`."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs/reference"
WIDTH, LABELS, ROW = 720, 230, 28
ROWS = re.compile(r"^\| ([^|]+) \| [\d.]+, [\d.]+ \| [\d.]+ \| ([\d.]+), [\d.]+ \|", re.MULTILINE)


def main() -> None:
    rows = [(name, float(time)) for name, time in ROWS.findall((DOCS / "performance.md").read_text())]
    scale = (WIDTH - LABELS - 70) / max(time for _, time in rows)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS}" y="20" font-weight="bold">/usr/bin/true after 50 ms idle, median</text>',
    ]
    for index, (name, time) in enumerate(sorted(rows, key=lambda row: row[1])):
        top, length = 34 + index * ROW, round(time * scale)
        colour = "#2563eb" if "`" in name else "#9ca3af"
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 15}" text-anchor="end">{name.replace("`", "")}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 15}">{time:.1f} ms</text>',
        ]
    size = f'width="{WIDTH}" height="{40 + len(rows) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "start.svg").write_text("\n".join([head, *parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
