"""Progress bars, which show only on a terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")


def track(items: Sequence[Item], description: str) -> Iterable[Item]:
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    hidden = not console.is_terminal or not items
    return rich.progress.track(items, description, console=console, transient=True, disable=hidden)


@contextmanager
def counting(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step, for work that is no loop over a sequence."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(
        console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        yield partial(progress.advance, progress.add_task(description, total=total))


def working(description: str) -> AbstractContextManager[object]:
    """Shows a spinner during work that has no steps to count."""
    import rich.console

    return rich.console.Console(stderr=True).status(description)
