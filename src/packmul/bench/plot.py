"""Draws speed against the number of tokens."""

import importlib.util
from pathlib import Path

from packmul.bench.peers import DENSE, OURS
from packmul.bench.results import Results

_SUFFIXES = (".svg", ".png", ".pdf")
_TITLES = {"chained": "Chained: back to back", "spaced": "Spaced: another kernel in between"}


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot is '{path}'; it must end in one of {', '.join(_SUFFIXES)}")
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib: pip install 'packmul[plots]'")


def plot(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    # Names stay text, and the same results give the same file.
    style = {"svg.fonttype": "none", "svg.hashsalt": "packmul", "text.parse_math": False}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(5 * len(results.modes) + 0.5, 4), layout="constrained")
        panels = figure.subplots(1, len(results.modes), sharey=True, squeeze=False)[0]
        tokens = sorted(results.values("m"))
        for axes, mode in zip(panels, results.modes, strict=True):
            for name in [name for name in results.names if name != DENSE]:
                points = (results.where(m=m) for m in tokens)
                speeds = [point.mean(mode, DENSE) / point.mean(mode, name) for point in points]
                width, order = (2.6, 3) if name == OURS else (1.2, 2)
                axes.plot(tokens, speeds, ".-", label=name, lw=width, zorder=order)
            axes.axhline(1, color="grey", lw=0.8, ls="--", label=DENSE)
            axes.set(xscale="log", xlabel="Tokens", title=_TITLES[mode])
            axes.set_xticks(tokens, map(str, tokens))
            axes.minorticks_off()
            axes.grid(alpha=0.25)
        panels[0].set(ylabel=f"Speed-up over {DENSE}", ylim=(0, None))
        panels[-1].legend(frameon=False)
        figure.suptitle(
            f"{', '.join(results.values('format'))} weights on {results.setup['device']}"
        )
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
