"""Draws the README's chart."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.language_models import DECODE, PREFILL, PROMPT, Result

_BARS = {
    "bitfold": ("bitfold int4", "#2563eb"),
    "llama.cpp": ("llama.cpp Q4_0", "#64748b"),
    "JAX float32": ("JAX float32", "#cbd5e1"),
}


def draw(results: list[Result], caption: str, path: Path) -> None:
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
