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
        rows = {name: row for name, row in rows.items() if "rate" in row}
        ours = [row for name, row in rows.items() if name.startswith("asyncload")]
        theirs = {name: row for name, row in rows.items() if not name.startswith("asyncload")}
        names = " or ".join(sorted({name.partition(",")[0] for name in theirs}))
        for line, colour, label in (
            (ours, _OURS, "asyncload, default settings"),
            (list(theirs.values()), _OTHERS, f"best peer, tuned ({names})"),
        ):
            counts = [row["cores"] for row in line]
            panel.plot(counts, [row["rate"] for row in line], "o-", color=colour, label=label)
            low, high = ([edge(row["rates"]) for row in line] for edge in (min, max))
            panel.fill_between(counts, low, high, color=colour, alpha=0.2, linewidth=0)
        emulated = any(row["slowdown_factor"] > 1 for row in ours)
        panel.set_xlabel("cores (emulated)" if emulated else "cores")
        panel.set(ylabel="samples/s over HTTPS at 30 ms", xticks=[r["cores"] for r in ours])
        panel.set_ylim(bottom=0)
        panel.yaxis.set_major_formatter("{x:,.0f}")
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
