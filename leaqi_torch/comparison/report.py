"""A comparison's figures, drawn without pyplot, and its self-contained HTML report."""

import io
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from leaqi_torch.comparison.trials import Table, TrialsByMethod, compute_curve, compute_label_scores

_MAX_LABEL_COUNT, _MAX_NAME_LENGTH, _MAX_OPEN_ROWS = 25, 32, 30
_STYLE = """
.leaqi-report { font-family: system-ui, sans-serif; max-width: 60rem; margin: auto }
.leaqi-report svg { max-width: 100%; height: auto }
.leaqi-report :is(details, figure) { overflow-x: auto; margin: 1.5rem 0 }
.leaqi-report :is(summary, figcaption, dt) { font-weight: 600 }
.leaqi-report dl { display: grid; grid-template-columns: auto 1fr; gap: 0.3rem 1rem }
.leaqi-report dl > * { float: none; width: auto; margin: 0; padding: 0 }
.leaqi-report table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.leaqi-report tr > * { padding: 0.2rem 0.7rem; white-space: nowrap; border-bottom: 1px solid #8884 }
.leaqi-report tr > * { text-align: right } .leaqi-report tr > :first-child { text-align: left }
"""
PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>LeaQI comparison</title></head>
<body><h1 class="leaqi-report">LeaQI comparison</h1>{}</body></html>
"""


@rc_context({"text.parse_math": False, "text.usetex": False})
def draw_figures(methods: TrialsByMethod, metric: str) -> dict[str, tuple[Figure, str]]:
    """Return each figure by title, with a caption that is empty if it has nothing to show."""
    asking = [trials for trials in methods.values() if trials[0].curve[-1].expert_queries]
    legend = "A query is one answer from the expert. Each line is a mean over seeds."
    if any(len(trials) > 1 for trials in asking):
        legend += " Its band is one standard deviation either side, not a confidence interval."
    if any(len(compute_curve(trials)) == 1 for trials in methods.values()):
        legend += " A dashed level is a method that was scored once."
    by_sentence = "The same runs, by how many sentences the expert had to read."
    has_stream = any(trials[0].get_settings().schedule == "stream" for trials in asking)
    by_label = f"Means over seeds, for up to {_MAX_LABEL_COUNT} labels, the most frequent first."
    return {
        f"{metric} against queries": (
            _draw_scores(methods, metric, "expert_queries"),
            legend * bool(asking),
        ),
        f"{metric} against sentences shown": (
            _draw_scores(methods, metric, "sentences_shown"),
            by_sentence * bool(asking),
        ),
        "Queries against words seen": (
            _draw_queries(methods),
            "A flatter line asks less often as it reads on." * has_stream,
        ),
        "F1 by label": (_draw_labels(methods), by_label * bool(compute_label_scores(methods))),
    }


def render_svg(figure: Figure) -> str:
    """Text stays text, so that the browser finds fonts for any script."""
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "leaqi"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def render_report(
    headline: str,
    about: str,
    descriptions: dict[str, str],
    parts: Sequence[Table | tuple[str, Figure, str]],
) -> str:
    """Return one element, whose style stays within it. A figure has a title and a caption."""
    terms = "".join(f"<dt>{escape(k)}</dt><dd>{escape(v)}</dd>" for k, v in descriptions.items())
    # The last two classes keep a notebook from reading text between dollar signs as mathematics.
    lines = [f'<div class="leaqi-report tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>']
    lines.append(
        f"<p><strong>{escape(headline)}</strong></p><p>{escape(about)}</p><dl>{terms}</dl>"
    )
    for part in parts:
        title, note = escape(part[0]), f"<p><small>{escape(part[-1])}</small></p>"
        if isinstance(part, Table) and part.rows:
            cells = [("th", part.header), *(("td", row) for row in part.rows)]
            rows = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in cells)
            lines.append(
                f"<details{' open' * (len(part.rows) <= _MAX_OPEN_ROWS)}><summary>{title}</summary>"
            )
            lines.append(f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>{note}</details>")
        elif not isinstance(part, Table) and part[2]:
            lines.append(
                f"<figure><figcaption>{title}</figcaption>{render_svg(part[1])}{note}</figure>"
            )
    return "\n".join([*lines, "</div>"])


def _draw_scores(methods: TrialsByMethod, metric: str, cost: str) -> Figure:
    (figure, axes), costs = _create_axes(methods, cost.replace("_", " "), metric), []
    for index, trials in enumerate(methods.values()):
        curve, style = compute_curve(trials), _get_style(index)
        if len(curve) == 1:
            axes.axhline(100 * curve[0].score, color=style["color"], linestyle="--", linewidth=1)
        points = [
            (getattr(mean, cost), 100 * mean.score, 100 * (mean.spread or 0)) for mean in curve
        ]
        x, y, spread = np.reshape([point for point in points if point[0] > 0], (-1, 3)).T
        axes.plot(x, y, **style)
        band = np.clip([y - spread, y + spread], 0, 100)
        axes.fill_between(x, *band, color=style["color"], alpha=0.15, linewidth=0)
        costs += list(x)
    low, high = min(costs, default=1) / 1.2, max(costs, default=10) * 1.2
    axes.set(xlim=(low, high), xscale="log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 500 else (1,)))
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
    return figure


def _draw_queries(methods: TrialsByMethod) -> Figure:
    figure, axes = _create_axes(methods, "words seen", "expert queries")
    for index, curve in enumerate(map(compute_curve, methods.values())):
        x, y = [mean.words_seen for mean in curve], [mean.expert_queries for mean in curve]
        axes.plot(x, y, clip_on=False, **_get_style(index))
    axes.set(xlim=0, ylim=0)
    return figure


def _draw_labels(methods: TrialsByMethod) -> Figure:
    scores = dict(list(compute_label_scores(methods).items())[:_MAX_LABEL_COUNT])
    figure, axes = _create_axes(
        methods, "F1 at the end of the runs", "", max(2.5, 1 + 0.35 * len(scores))
    )
    rows = np.arange(len(scores))
    for index, column in enumerate(zip(*scores.values(), strict=True)):
        axes.plot(
            column,
            rows + 0.6 * (index + 0.5) / len(methods) - 0.3,
            linestyle="",
            **_get_style(index),
        )
    for row in rows[::2]:
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    axes.grid(False, axis="y")
    axes.set_yticks(rows, map(_truncate_name, scores), parse_math=False)
    axes.set_ylim(max(1, len(scores)) - 0.5, -0.5)
    return figure


def _create_axes(methods: TrialsByMethod, x: str, y: str, height: float = 4) -> tuple[Figure, Axes]:
    figure = Figure((8.5, max(height, 0.5 + 0.23 * len(methods))), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], **_get_style(index)) for index in range(len(methods))]
    figure.legend(handles, map(_truncate_name, methods), loc="outside right upper", frameon=False)
    return figure, axes


def _get_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "marker": "osD^vPX"[index % 7], "markersize": 4.5}


def _truncate_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
