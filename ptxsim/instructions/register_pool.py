"""`setmaxnreg`. A warp that asks for more registers than others have given up waits for ever."""

from math import prod

from ptxsim.barriers import Barrier
from ptxsim.decoding import Effect, Instruction, effect
from ptxsim.faults import IllegalOperation, Unsupported
from ptxsim.lanes import WARP_SIZE
from ptxsim.machine import Cta, Warp
from ptxsim.syntax import Entry

_PARTITIONS = 4
_PARTITION_REGISTERS = 512  # for each lane


def _registers_at_launch(entry: Entry) -> int:
    """ptxas gives a kernel with `setmaxnreg` all that its launch bounds allow."""
    if "maxnreg" in entry.directives:
        return entry.directives["maxnreg"][0]
    threads = entry.directives.get("maxntid") or entry.directives.get("reqntid")
    if threads is None:
        raise Unsupported("needs launch bounds, without which ptxas ignores it")
    warps = -(-prod(threads) // WARP_SIZE) * entry.directives.get("minnctapersm", (1,))[0]
    return min(248, _PARTITION_REGISTERS // -(-warps // _PARTITIONS) // 8 * 8)


class _Pool(Barrier):
    """As a barrier, it completes a phase whenever registers are given up."""

    def __init__(self, cta: Cta) -> None:
        super().__init__(f"the spare registers of {cta.name}")
        self.held = [_registers_at_launch(cta.cluster.grid.symbols.entry)] * len(cta.warps)
        self.total = sum(self.held)

    def __str__(self) -> str:
        return f"{self.name} (its warps hold {self.held} a thread, of {self.total} in all)"


@effect("setmaxnreg")
def set_register_limit(i: Instruction) -> Effect:
    i.need_family(90, 100, 110, 120)
    grows = i.need("inc", "dec") == "inc"
    for modifier in ("sync", "aligned", "u32"):
        i.need(modifier)
    if (count := i.constant()) not in range(24, 257, 8):
        raise Unsupported(f"a limit of {count} registers")
    _registers_at_launch(i.symbols.entry)
    i.aligned()

    def run(warp: Warp, lanes: int) -> None:
        pool = warp.cta.unit(_Pool)
        more = count - pool.held[warp.index]
        if more and (more > 0) != grows:
            raise IllegalOperation(f"the warp holds {pool.held[warp.index]} registers a thread")
        if sum(pool.held) + more > pool.total:
            warp.sleep(lanes, [pool])
        else:
            pool.held[warp.index] = count
            if not grows:
                pool.complete_phase()

    return run
