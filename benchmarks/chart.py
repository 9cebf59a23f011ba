"""Draws the README's charts."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.language_models import DECODE, PREFILL, PROMPT, Result

_BARS = {
    "bitfold": ("bitfold int4", "#2563eb"),
    "llama.cpp": ("llama.cpp Q4_0", "#64748b"),
    "JAX float32": ("JAX float32", "#cbd5e1"),
}


Points = dict[str, tuple[float, float]]  # Megabytes and KL, by a recipe's name.


def draw_speed(results: list[Result], caption: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {DECODE: "Decoding", PREFILL: f"Prefill of {PROMPT} tokens"}
    for axes, (task, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        rows = [result for result in results if (result.task, result.format) == (task, "int4")]
        for i, (who, (label, colour)) in enumerate(_BARS.items()):
            ratios = [row.tokens_per_s[who] / row.tokens_per_s["llama.cpp"] for row in rows]
            bars = axes.barh(
                np.arange(len(rows)) + 0.28 * (i - 1), ratios, 0.26, color=colour, label=label
            )
            axes.bar_label(
                bars, [f"{row.tokens_per_s[who]:,.0f}" for row in rows], padding=3, size=8
            )
        axes.set_yticks(range(len(rows)), [row.model for row in rows])
        axes.set(title=f"{title}, tokens a second", xlabel="Speed relative to llama.cpp")
        axes.set(ylim=(len(rows) - 0.5, -0.5), xmargin=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        title=caption,
        frameon=False,
    )
    figure.savefig(path, dpi=110)


def draw_quality(ours: Points, theirs: Points, model: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for points, who, style, label, offset in (
        (ours, "bitfold", "o-", "bitfold, with no data set", (-6, -11)),
        (theirs, "llama.cpp", "s", "llama.cpp, with an importance matrix", (6, 3)),
    ):
        colour, side = _BARS[who][1], "right" if offset[0] < 0 else "left"
        axes.plot(*zip(*points.values(), strict=True), style, color=colour, label=label)
        for name, point in points.items():
            axes.annotate(name, point, offset, textcoords="offset points", size=8, ha=side)
    axes.set(title=f"{model} on WikiText-2", xlabel="Weights, MB", yscale="log", xmargin=0.08)
    axes.set(ylabel="KL divergence from the float model")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)
