"""Progress bars, which show only on a terminal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    hidden = not console.is_terminal or not items
    return rich.progress.track(items, description, console=console, transient=True, disable=hidden)
