"""The charts in docs/img."""

from pathlib import Path

from matplotlib.figure import Figure

_OURS, _OTHERS = "#0b6fb8", "#a9afb6"
_HEADLINES = {"small": "16 KB objects", "images": "90 KB JPEGs, Pillow to 224x224"}
_WAITS = {"clips": "Video frames on a network mount", "audio": "Audio from S3, with validation"}


def _panels(results: dict, titles: dict, size: tuple[float, float], rows: bool):
    names = [name for name in titles if name in results]
    if not names:
        return None, []
    figure = Figure(size, dpi=110, layout="constrained")
    shape = (len(names), 1) if rows else (1, len(names))
    panels = list(figure.subplots(*shape, squeeze=False).flat)
    for panel, name in zip(panels, names, strict=True):
        panel.set_title(titles[name], loc="left", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
    return figure, [(p, results[n]["rows"]) for p, n in zip(panels, names, strict=True)]


def headline(results: dict, path: Path) -> None:
    figure, panels = _panels(results, _HEADLINES, (11, 4), rows=False)
    for panel, rows in panels:
        rates = {name: row["rate"] for name, row in rows.items() if "rate" in row}
        names = sorted(rates.keys() - {"limit"}, key=rates.get)
        colours = [_OURS if name.startswith("asyncload") else _OTHERS for name in names]
        bars = panel.barh(names, [rates[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.margins(x=0.15)
        panel.set_xlabel("samples/s from S3 at 30 ms")
    if figure:
        figure.savefig(path)


def waits(results: dict, path: Path) -> None:
    figure, panels = _panels(results, _WAITS, (9, 5.5), rows=True)
    for panel, rows in panels:
        for name in ("dataloader", "asyncload"):
            if steps := rows.get(name, {}).get("waits"):
                colour = _OURS if name == "asyncload" else "#d9822b"
                panel.plot(steps, ".-", color=colour, label=name.replace("datal", "DataL"))
        panel.set(xlabel="step", ylabel="wait for the batch, s")
        if panel.lines:
            panel.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    if figure:
        figure.savefig(path)


def draw(results: dict, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    headline(results, folder / "headline.png")
    waits(results, folder / "waits.png")
