"""Draws curves: `plot FILE X_LABEL Y_LABEL`, with `{name: [xs, ys]}` on standard input."""

import json
import sys

import matplotlib
from matplotlib.figure import Figure


def main(path: str, x_label: str, y_label: str) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shoal"})
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, (xs, ys) in json.load(sys.stdin).items():
        axes.plot(xs, ys, marker="o", markersize=4, label=f"{name}: {ys[-1]:.3f}")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
