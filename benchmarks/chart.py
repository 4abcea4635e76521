"""The chart of hand-over times."""

import numpy as np
from matplotlib.figure import Figure


def draw(rows, machine, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    groups = {
        where: [row for row in rows if row.what.startswith(f"{where}: ") and " to " in row.what]
        for where in ("GPU", "CPU")
    }
    groups = {where: pairs for where, pairs in groups.items() if pairs}
    for axes, (where, pairs) in zip(figure.subplots(1, len(groups), squeeze=False)[0], groups.items(), strict=True):
        positions = np.arange(len(pairs))
        for shift, side, label, colour in (
            (-0.2, "ours", "unidev.to", "#1f6fb2"),
            (0.2, "peer", "from_dlpack", "#aab2bb"),
        ):
            bars = axes.barh(
                positions + shift, [getattr(row, side) * 1e6 for row in pairs], 0.4, label=label, color=colour
            )
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.set_yticks(positions, [row.what.partition(": ")[2] for row in pairs])
        axes.invert_yaxis()
        axes.set(title=where, xlabel="µs for one hand-over (less is better)", xmargin=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.suptitle(machine, fontsize=8)
    figure.savefig(path)
