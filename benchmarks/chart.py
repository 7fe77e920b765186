"""Draw docs/speed.svg from the tables of whole steps in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n## ")[1]
    rows = re.findall(r"^\| (\w+) \| [\d.]+ \| [^|]+ \| ([\d.]+)×", section, re.MULTILINE)
    names, ratios = zip(*sorted(((name, float(ratio)) for name, ratio in rows), key=lambda row: row[1]), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tapegrad"})
    figure, axes = plt.subplots(figsize=(7, 9), layout="constrained")
    axes.bar_label(axes.barh(names, ratios), fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Speed-up of a whole step over the best rival", ymargin=0.01, xmargin=0.08)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
