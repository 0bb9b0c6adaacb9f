"""Training curves."""

from typing import Any

from matplotlib.figure import Figure

# Each panel's metrics, by name or by the prefix before a band's name.
_PANELS = {
    "Loss": ("loss", "val_loss", "low_loss", "high_loss", "student_loss", "teacher_loss", "distillation_loss"),
    "Loss by band": ("band_loss",),
    "Score": ("accuracy", "val_accuracy", "teacher_accuracy", "f1", "val_f1", "val_miou", "knn"),
    "Learning rate": ("learning_rate",),
    "Images a second": ("images_per_second",),
}
_BAND_COLOURS = {"red": "tab:red", "green": "tab:green", "blue": "tab:blue", "nir": "tab:purple", "ndsm": "tab:grey"}


def curves(lines: list[dict[str, Any]]) -> Figure:
    names = list(dict.fromkeys(name for line in lines for name in line))
    panels = {
        title: shown
        for title, kinds in _PANELS.items()
        if (shown := [name for kind in kinds for name in names if name.partition("/")[0] == kind])
    }
    rows = -(-len(panels) // 2)
    figure = Figure(figsize=(9.3, 2.7 * rows), layout="constrained")
    for place, (title, shown) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 2, place)
        is_known = all(name.partition("/")[2] in _BAND_COLOURS for name in shown)
        for name in shown:
            steps, values = zip(*((line["step"], line[name]) for line in lines if name in line), strict=True)
            label = name.split("/", 1)[-1].replace("_", " ").replace("$", r"\$")
            axes.plot(
                steps,
                values,
                label=label,
                color=_BAND_COLOURS.get(label) if is_known else None,
                linewidth=1.2,
                marker="o" if len(steps) < 20 else None,
                markersize=3,
            )
        axes.set(title=title, xlabel="step", ylim=(None if title == "Score" else 0, None))
        axes.grid(alpha=0.25)
        if len(axes.lines) > 1 or title == "Score":
            axes.legend(fontsize=8, ncols=-(-len(axes.lines) // 5))
    return figure
