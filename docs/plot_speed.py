"""Draws speed.svg from the output of `infercts bench --json`. It needs matplotlib.

python docs/plot_speed.py bench.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot, ticker

_AHEAD, _BEHIND = "#2b6cb0", "#c05621"


def draw(record: dict[str, Any], path: Path) -> None:
    groups = [group for group in record["groups"] if group["compared"]]
    if not groups:
        sys.exit("no workload was timed with both the first backend and another")
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7.5, 1 + 0.28 * len(groups)), layout="constrained")
    for place, group in enumerate(groups):
        ratios = [row["ratio"] for row in group["workloads"] if row["ratio"]]
        colours = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
        axes.hlines(place, min(ratios), max(ratios), color="lightgrey", zorder=1)
        axes.scatter(ratios, [place] * len(ratios), 18, colours, alpha=0.8)
        axes.scatter(group["mean_ratio"], place, 110, "black", marker="|")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.set_yticks(range(len(groups)), [f"{x['name']}   {x['mean_ratio']:.2f}" for x in groups])
    stack = record["runs"][0]["stack"]
    axes.set_xlabel(
        f"The fastest peer's time over {stack['backend']}'s, on an {stack['device']['name']}.\n"
        "A dot is a workload. The bar and the figure are the group's geometric mean."
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(__file__).with_name("speed.svg"))
