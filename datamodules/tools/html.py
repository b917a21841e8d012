"""A check's report as one HTML page that needs no other file."""

import base64
import io
import math
from collections import Counter
from collections.abc import Mapping
from html import escape

from datamodules.tools.report import Copy, Report

_MOST_GROUPS, _MOST_COPIES, _MOST_BARS, _MOST_PROBLEMS = 60, 8, 40, 500
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.6em 0 .5em; border-bottom: 1px solid #d8dee4 }
h3 { margin: 0 0 .3em; font-size: 1em }
.cards, .group, .charts { display: flex; flex-wrap: wrap; gap: 12px }
.card { flex: 1; padding: .6em .9em; border-radius: 8px; background: #eef7ee }
.card b { display: block; font-size: 1.7em }
.bad { background: #fde8e8 } .odd { background: #fff4d6 }
.group { padding: 10px 0; border-bottom: 1px solid #eaeef2 }
figure { margin: 0; width: 220px; font-size: 12px; overflow-wrap: anywhere }
figure img { display: block; height: 130px; max-width: 220px; object-fit: contain; object-position: left }
li { overflow-wrap: anywhere }
.charts > div { flex: 1 1 280px }
.bars { display: grid; grid-template-columns: fit-content(45%) 1fr; gap: 2px 8px; font-size: 13px }
.bars span { overflow: hidden; white-space: nowrap; text-overflow: ellipsis }
.bars i { display: inline-block; height: 11px; margin-right: 6px; background: #4c78a8 }
"""


def to_html(report: Report) -> str:
    """A page that shows the findings, with the images of any copies.

    Args:
        report: What `check` returned.

    Examples:
        >>> Path("report.html").write_text(to_html(check(data)), "utf-8")
    """
    counts = {title: len(found) for title, found in (report.problems | report.copies).items()}
    cards = "".join(
        f'<div class="card {("bad" if at < 3 else "odd") if count else ""}"><b>{count:,}</b>{title}</div>'
        for at, (title, count) in enumerate(counts.items())
    )
    samples = ", ".join(f"{count:,} in {split}" for split, count in report.samples.items())
    parts = [
        f"<h1>Data check: {'passed' if report.ok else 'failed'}</h1><p>Samples: {samples}.</p>",
        f'<div class="cards">{cards}</div>',
    ]
    for title, problems in report.problems.items():
        items = "".join(f"<li>{escape(each.message)}</li>" for each in problems[:_MOST_PROBLEMS])
        parts.append(_section(title, f"<ul>{items}</ul>", len(problems), _MOST_PROBLEMS))
    for title, groups in report.copies.items():
        rows = "".join(
            f'<div class="group">{"".join(map(_figure, each[:_MOST_COPIES]))}</div>' for each in groups[:_MOST_GROUPS]
        )
        parts.append(_section(title, rows, len(groups), _MOST_GROUPS))
    if report.class_counts:
        parts.append(_charts("Class balance", {split: _extremes(each) for split, each in report.class_counts.items()}))
    if report.sizes:
        parts.append(_charts("Image sizes", _size_charts(report.sizes)))
        parts.append(f"<h2>Channels</h2><p>Mean {report.mean}, standard deviation {report.std}.</p>")
    head = f'<meta charset="utf-8"><title>Data check</title><style>{_STYLE}</style>'
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(parts)}</body></html>'


def _section(title: str, body: str, count: int, shown: int) -> str:
    more = f"<p>And {count - shown:,} more, which <code>--json</code> lists.</p>" if count > shown else ""
    return f"<h2>{title}</h2>{body}{more}" if count else ""


def _figure(copy: Copy) -> str:
    image, out = copy.load(), io.BytesIO()
    size = f"{image.width}×{image.height}"
    image.thumbnail((260, 260))
    image.save(out, "JPEG", quality=80)
    facts = escape(" · ".join([copy.split, *copy.classes, size]))
    source = f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"
    return f'<figure><img alt="" src="{source}"><figcaption><b>{facts}</b><br>{escape(copy.id)}</figcaption></figure>'


def _extremes(counts: Mapping[str, int]) -> Mapping[str, int]:
    if len(counts) <= _MOST_BARS:
        return counts
    ranked = Counter(counts).most_common()
    middle = {f"({len(ranked) - _MOST_BARS} more; median)": ranked[len(ranked) // 2][1]}
    return {**dict(ranked[: _MOST_BARS // 2]), **middle, **dict(ranked[-_MOST_BARS // 2 :])}


def _size_charts(sizes: Counter[tuple[int, int]]) -> dict[str, Mapping[str, int]]:
    sides: Counter[int] = Counter()
    shapes: Counter[int] = Counter()
    for (width, height), count in sizes.items():
        sides[int(math.log2(min(width, height)))] += count
        shapes[round(3 * math.log2(width / height))] += count
    return {
        "Shorter side": {
            f"{2**power} to {2 ** (power + 1) - 1}": sides[power] for power in range(min(sides), max(sides) + 1)
        },
        "Width over height": {
            f"about {2 ** (step / 3):.2g}": shapes[step] for step in range(min(shapes), max(shapes) + 1)
        },
        "Commonest sizes": {f"{width}×{height}": count for (width, height), count in sizes.most_common(8)},
    }


def _charts(title: str, charts: Mapping[str, Mapping[str, int]]) -> str:
    drawn = []
    for name, counts in charts.items():
        most = max(counts.values()) or 1
        bars = (
            f'<span>{escape(key)}</span><span><i style="width:{70 * count / most:.1f}%"></i>{count:,}</span>'
            for key, count in counts.items()
        )
        drawn.append(f'<div><h3>{name}</h3><div class="bars">{"".join(bars)}</div></div>')
    return f'<h2>{title}</h2><div class="charts">{"".join(drawn)}</div>'
