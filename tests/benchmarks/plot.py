"""Draws docs/performance.svg from the table of targets in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[2] / "docs"
ROW = re.compile(r"^\| (.+?) \|.+\| ((?:over )?([\d.]+)[x%]) \| (([\d.]+)[x%]) \| [A-Z] \|$", re.MULTILINE)


def main():
    rows = ROW.findall((DOCS / "performance.md").read_text())[::-1]
    shares = [float(result) / float(target) for _, _, result, _, target in rows]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, axes = plt.subplots(figsize=(9, 0.3 * len(rows) + 0.8), layout="constrained")
    colours = ["#2a7ab0" if share >= 1 else "#d98a2b" for share in shares]
    bars = axes.barh([row[0].replace("`", "") for row in rows], shares, color=colours)
    labels = [f"{result} of {target}" for _, result, _, target, _ in rows]
    axes.bar_label(bars, labels, padding=3, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Result divided by target", xlim=(0, max(shares) * 1.2), ylim=(-0.6, len(rows) - 0.4))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None})
    return figure


if __name__ == "__main__":
    main()
