"""Progress bars, which show only on a terminal."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    hidden = not console.is_terminal or not items
    return rich.progress.track(items, description, console=console, transient=True, disable=hidden)


def working(description: str) -> AbstractContextManager[object]:
    """Shows a spinner during work that has no steps to count."""
    import rich.console

    return rich.console.Console(stderr=True).status(description)
