"""The charts in docs/img."""

from pathlib import Path

from matplotlib.figure import Figure

_OURS, _OTHERS = "#0b6fb8", "#d9822b"
_CORES = {"cores-small": "16 KB objects", "cores-images": "90 KB JPEGs, the same decoder"}
_WAITS = {"clips": "Video frames on a network mount", "audio": "Audio from S3, with validation"}


def _panels(results: dict, titles: dict, size: tuple[float, float], rows: bool):
    names = [name for name in titles if results.get(name, {}).get("rows")]
    if not names:
        return None, []
    figure = Figure(size, dpi=110, layout="constrained")
    shape = (len(names), 1) if rows else (1, len(names))
    panels = list(figure.subplots(*shape, squeeze=False).flat)
    for panel, name in zip(panels, names, strict=True):
        panel.set_title(titles[name], loc="left", fontweight="bold")
        panel.spines[["top", "right"]].set_visible(False)
    return figure, [(p, results[n]["rows"]) for p, n in zip(panels, names, strict=True)]


def cores(results: dict, path: Path) -> None:
    figure, panels = _panels(results, _CORES, (11, 4), rows=False)
    for panel, rows in panels:
        cores = max(row.get("cores", 0) for row in rows.values())
        raced = {name: row for name, row in rows.items() if row.get("cores") == cores}
        for place, (name, row) in enumerate(raced.items()):
            is_ours, keys = name.startswith("asyncload"), ("first_rate", "rate")
            spread = [[abs(row["ranges"][key][end] - row[key]) for key in keys] for end in (0, 1)]
            panel.bar(
                [window + 0.4 * place - 0.2 for window in (0, 1)],
                [row[key] for key in keys],
                0.38,
                yerr=spread,
                color=_OURS if is_ours else _OTHERS,
                label=name.partition(",")[0] + (", default settings" if is_ours else ", tuned"),
            )
        kind = "emulated cores" if row["slowdown_factor"] > 1 else "cores"
        panel.set_xticks([0, 1], ["the first 3 s", "the next 3 s"])
        panel.set_ylabel(f"samples/s on {cores} {kind}")
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.margins(y=0.25)
        panel.legend(frameon=False, loc="upper left")
    if figure:
        figure.savefig(path)


def waits(results: dict, path: Path) -> None:
    figure, panels = _panels(results, _WAITS, (9, 5.5), rows=True)
    for panel, rows in panels:
        for name in ("dataloader", "asyncload"):
            if steps := rows.get(name, {}).get("waits"):
                colour = _OURS if name == "asyncload" else _OTHERS
                panel.plot(steps, ".-", color=colour, label=name.replace("datal", "DataL"))
        panel.set(xlabel="step", ylabel="wait for the batch, s")
        if panel.lines:
            panel.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    if figure:
        figure.savefig(path)


def draw(results: dict, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cores(results, folder / "cores.png")
    waits(results, folder / "waits.png")
