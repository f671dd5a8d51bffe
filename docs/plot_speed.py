"""Draws speed.svg from the H100's times. It needs matplotlib."""

import json
from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent
TIMES = DOCS.parent / "measurements" / "h100" / "beside-peers.json"


def speedups() -> dict[str, float]:
    times: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in json.loads(TIMES.read_text())["times"]:
        times[row["operation"], row["shape"]][row["kernel"]] = row["median_us"]
    found = {}
    for (operation, shape), peers in times.items():
        if builtin := peers.pop("builtin", None):
            found[f"{operation}  {shape}"] = min(peers.values()) / builtin
    return found


def draw(ratios: dict[str, float]) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7.5, 7.5), layout="constrained")
    colours = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [x - 1 for x in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.5, 4.5), ylim=(len(ratios) - 0.3, -0.7))
    axes.set_xticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"])
    axes.minorticks_off()
    axes.set_xlabel("The fastest peer's time over the builtin's, on an H100")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(speedups())
