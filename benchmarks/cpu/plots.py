"""The performance page's plots. Each takes ``tables.columns`` and the file to write."""

import matplotlib
from matplotlib.figure import Figure

STYLE = {"svg.fonttype": "none", "svg.hashsalt": "qbackends", "font.size": 9}
COLOURS = {"qbackends": "#1769aa", "llama.cpp": "#e08214"}
LINES = {
    "qbackends int4": ("#1769aa", "-"),
    "qbackends int8": ("#1769aa", "--"),
    "qbackends nf4": ("#1769aa", ":"),
    "torch int4, bf16": ("#2e8b57", "-"),
    "torch int8, bf16": ("#2e8b57", "--"),
    "bitsandbytes int8": ("#b2182b", "--"),
    "bitsandbytes NF4": ("#b2182b", ":"),
}
SERIES = {
    "llama.cpp": ("llama.cpp, with an importance matrix", "#e08214", "o-"),
    "no data": ("qbackends, with no data", "#1769aa", ".:"),
    "calibrated": ("qbackends, calibrated", "#1769aa", "o-"),
    "calibrated GGUF": ("qbackends, calibrated, as GGUF", "#2e8b57", "D"),
}


def save(figure, path):
    figure.savefig(path, metadata={"Date": None})


@matplotlib.rc_context(STYLE)
def rows(columns, path):
    figure = Figure((7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    counts = [int(name.split()[0]) for name in columns]
    for name, (colour, dashes) in LINES.items():
        if all(name in times for times in columns.values()):
            gains = [times["float32"] / times[name] for times in columns.values()]
            axes.loglog(counts, gains, color=colour, linestyle=dashes, marker=".", label=name)
    axes.axhline(1, color="grey", linewidth=1, label="float32")
    axes.set_xticks(counts, map(str, counts))
    axes.set_yticks(ticks := [0.1, 0.3, 1, 3, 10], map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="rows", ylabel="speed over float32")
    figure.legend(loc="outside right upper", frameon=False)
    save(figure, path)


@matplotlib.rc_context(STYLE)
def bars(columns, path):
    """A panel for each figure, with a bar for each contender whose weights are real."""
    columns = {name: values for name, values in columns.items() if name != "perplexity"}
    names = list(columns.get("weights, MB") or next(iter(columns.values())))
    figure = Figure((2 + 2 * len(columns), 0.8 + 0.28 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    colours = [COLOURS.get(name.split()[0], "#999999") for name in names]
    for axes, (title, values) in zip(panels, columns.items(), strict=True):
        drawn = axes.barh(names, [values.get(name, 0) for name in names], color=colours)
        labels = [f"{float(f'{values[n]:.3g}'):g}" if n in values else "" for n in names]
        axes.bar_label(drawn, labels, padding=2)
        axes.set(title=title, xticks=[])
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    save(figure, path)


@matplotlib.rc_context(STYLE)
def ratios(columns, path):
    """Our int4 over llama.cpp's Q4_0, with a panel for prompts and one for decoding."""
    figure = Figure((7.5, 2.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, phase in zip(panels, ("prompt", "decoding"), strict=True):
        gains = {
            name.partition(f", {phase}")[0]: speeds["qbackends int4"] / speeds["llama.cpp Q4_0"]
            for name, speeds in columns.items()
            if phase in name and "llama.cpp Q4_0" in speeds
        }
        drawn = axes.barh(list(gains), list(gains.values()), color=COLOURS["qbackends"])
        axes.bar_label(drawn, fmt="%.1f", padding=2)
        axes.axvline(1, color=COLOURS["llama.cpp"])
        axes.set(title=phase, xticks=[1], xticklabels=["llama.cpp Q4_0"])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    save(figure, path)


@matplotlib.rc_context(STYLE)
def quality(records, path):
    """KL against megabytes, with a panel for each model. It takes the races' own records."""
    figure = Figure((7.5, 3.4), layout="constrained")
    panels = figure.subplots(1, len(records), squeeze=False, width_ratios=[2, 1][: len(records)])[0]
    for axes, record in zip(panels, records, strict=True):
        sizes, losses = record["figures"]["MB"], record["figures"]["WikiText KL"]
        for series, (label, colour, style) in SERIES.items():
            names = sorted((n for n in sizes if n.split(", ")[0] == series), key=sizes.get)
            points = [sizes[n] for n in names], [losses[n] for n in names]
            axes.semilogy(*points, style, color=colour, label=label if axes is panels[0] else None)
            for name in names if series == "llama.cpp" else ():
                place = {"xytext": (5, 3), "textcoords": "offset points"}
                axes.annotate(name.split(", ")[1], (sizes[name], losses[name]), **place)
        low, high = min(losses.values()) / 1.3, max(losses.values()) * 1.3
        ticks = [t for t in (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5) if low <= t <= high]
        axes.set_yticks(ticks, map(str, ticks))
        axes.minorticks_off()
        span = 0.95 * min(sizes.values()), 1.07 * max(sizes.values())
        axes.set(title=record["title"], xlabel="MB", xlim=span, ylim=(low, high))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("KL from float32 (lower is better)")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save(figure, path)
