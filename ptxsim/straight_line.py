"""Speeds up a run of pure instructions, without changing what it leaves in any register.

A NumPy call costs the same on 32 lanes as on 256, and rounding to bf16 takes twenty calls. So
repeated instructions become copies, and independent ones of a kind are computed together.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import count
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from ptxsim.decoding import Pure, copy_register
from ptxsim.lanes import WARP_SIZE, Array, Registers


class Operation(NamedTuple):
    run: Pure
    reads: list[int]
    writes: list[int]
    kind: Hashable | None = None  # equal if they compute the same function of their reads
    lanewise: Callable[..., Array] | None = None  # that function, if it takes any number of lanes


def optimise(operations: list[Operation]) -> list[Pure]:
    functions: list[Pure] = []
    for level in _levels(_without_repeats(operations)):
        batches: dict[Hashable, list[Operation]] = defaultdict(list)
        for operation in level:
            if operation.lanewise:
                batches[operation.kind].append(operation)
            else:
                functions.append(operation.run)
        functions += map(_together, batches.values())
    return functions


def _without_repeats(operations: list[Operation]) -> Iterator[Operation]:
    """Numbers the values, and copies those that some register still holds."""
    numbers = count()
    held: dict[int, int] = defaultdict(numbers.__next__)  # slot -> the number of its value
    computed: dict[Hashable, list[tuple[int, int]]] = {}  # -> the slots and numbers of its results
    for operation in operations:
        key = operation.kind, *[held[slot] for slot in operation.reads]
        earlier = computed.get(key) if operation.kind else None
        if earlier and all(held[s] == n and s not in operation.writes for s, n in earlier):
            for slot, (source, number) in zip(operation.writes, earlier, strict=True):
                held[slot] = number
                yield Operation(copy_register(slot, source), [source], [slot])
        else:
            computed[key] = [(slot, next(numbers)) for slot in operation.writes]
            held.update(computed[key])
            yield operation


def _levels(operations: Iterator[Operation]) -> list[list[Operation]]:
    """Puts each operation as early as it can go. Those of one level may run in any order."""
    levels: list[list[Operation]] = []
    written: dict[int, int] = defaultdict(int)  # slot -> the first level after its last write
    used: dict[int, int] = defaultdict(int)  # the same for its last read or write
    for operation in operations:
        after = [
            *map(written.__getitem__, operation.reads),
            *map(used.__getitem__, operation.writes),
        ]
        level = max(after)
        if level == len(levels):
            levels.append([])
        levels[level].append(operation)
        for slot in operation.reads:
            used[slot] = max(used[slot], level + 1)
        for slot in operation.writes:
            written[slot] = used[slot] = level + 1
    return levels


def _together(operations: list[Operation]) -> Pure:
    function = operations[0].lanewise
    if len(operations) == 1 or function is None:
        return operations[0].run
    columns = [itemgetter(*slots) for slots in zip(*[o.reads for o in operations], strict=True)]
    slots = [operation.writes[0] for operation in operations]

    def run(r: Registers) -> None:
        results = function(*[np.concatenate(column(r)) for column in columns])
        for slot, result in zip(slots, results.reshape(-1, WARP_SIZE), strict=True):
            r[slot] = result

    return run
