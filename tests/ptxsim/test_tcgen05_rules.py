"""Each kernel here is sound with the left of «this|that», and has one fault with the right."""

import re
from typing import NamedTuple

import pytest

import ptxsim
from tests.ptxsim.probes.probe import fill_tile
from tests.ptxsim.running import run_body

pytestmark = pytest.mark.sim

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
SYNC = f"{BEFORE} barrier.cluster.arrive; barrier.cluster.wait; {AFTER}"
STORED, LOADED = "tcgen05.wait::st.sync.aligned;", "tcgen05.wait::ld.sync.aligned;"
COMMIT = "tcgen05.commit.GROUP.mbarrier::arrive::one.shared::cluster.b64 [%barrier];"
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 %p0, [%barrier], 0; @!%p0 bra again; }"
FINISH = f"@%first {COMMIT} {WAIT} {AFTER}"
F16, SCALED = 1 << 4 | 1 << 17 | 8 << 24, 1 << 17 | 1 << 23 | 8 << 24  # M = 128, N = 8
HELD = {"a": "[%r90+16]", "form": F16 + (1 << 17)}  # A in tensor memory, and N = 16


def allocate(columns):
    return f"@%p6 tcgen05.alloc.GROUP.sync.aligned.shared::cta.b32 [%tile+8192], {columns};"


def free(columns):
    return f"@%p6 tcgen05.dealloc.GROUP.sync.aligned.b32 %r90, {columns};"


def store(column=0, value="0"):
    return f"mov.b32 %r0, {value}; tcgen05.st.sync.aligned.32x32b.x1.b32 [%r91+{column}], {{%r0}};"


def load(offset=0):
    return f"tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r0}}, [%r91+{offset}];"


def mma(d=0, a="%d0", form=F16, adds=0, guard="%first"):
    return f"@{guard} tcgen05.mma.GROUP.kind::f16 [%r90+{d}], {a}, %d0, {form}, {adds};"


def scaled_mma(form=SCALED):
    opcode = "tcgen05.mma.GROUP.kind::mxf8f6f4.block_scale"
    return f"@%first {opcode} [%r90], %d0, %d0, {form}, [%r90+8], [%r90+8], 0;"


def copy(column=8):
    return f"@%first tcgen05.cp.GROUP.128x256b [%r90+{column}], %d0;"


def with_memory(body):
    """%r90 is the address of 32 columns, %r91 the warp's lanes of them, and %d0 describes zeros."""
    return f"""{fill_tile(4096, 0)} mov.b64 %d0, 0x0000401000080040;
        @%first mbarrier.init.shared.b64 [%barrier], 1; {allocate(32)} {SYNC}
        ld.shared.b32 %r90, [%tile+8192]; mad.lo.u32 %r91, %r95, 0x200000, %r90;
        {body} {SYNC} {free(32)}"""


class Case(NamedTuple):
    body: str
    report: str
    fault: type[ptxsim.Fault] = ptxsim.TensorMemoryMisuse
    blocks: int = 1


def bad_form(form, report, fault=ptxsim.IllegalOperation):
    return Case(f"{mma(form=f'«{F16}|{form}»')} {FINISH}", report, fault)


ONE_MORE = f"ld.shared.b32 %r90, [%tile+8192]; {free(32)} mov.b32 %r90, 480;"
CASES = {
    "odd allocation": Case(f"«|{allocate(24)}»", "24 columns: not 32"),
    "growing allocation": Case(f"«|{allocate(64)}»", "none may grow"),
    "late allocation": Case(
        f"""bar.sync 0; «|@%p6 tcgen05.relinquish_alloc_permit.GROUP.sync.aligned;» {allocate(32)}
        bar.sync 0; {ONE_MORE}""",
        "after tcgen05.relinquish",
    ),
    "no room": Case(f"bar.sync 0; «|{allocate(32) * 16}»", "no 32 free columns", ptxsim.Deadlock),
    "wrong size freed": Case(f"«|{free(64)}»", "no allocation of 64 columns"),
    "use after free": Case(
        f"bar.sync 0; «|{free(32)} bar.sync 0;» {store()} {STORED}", "column 480 .* not allocated"
    ),
    "assumed address": Case(f"«|sub.u32 %r91, %r91, %r90;» {store()} {STORED}", "column 0 .* not"),
    "past the end": Case(f"{store('«31|32»')} {STORED}", "column 512 .* not allocated"),
    "another warp's lanes": Case(
        f"«|xor.b32 %r91, %r91, 0x200000;» {store()} {STORED}", "where this warp reaches"
    ),
    "unwritten column": Case(f"{store()} {STORED} {load('«0|1»')} {LOADED}", "never been written"),
    "unwritten sums": Case(f"{mma(adds='«0|1»')} {FINISH}", "never been written"),
    "own store": Case(f"{store()} «{STORED}|» {load()} {LOADED}", "wait::st", ptxsim.Race),
    "halves that meet": Case(
        f"""mov.b32 %r0, «7|%t»; tcgen05.st.sync.aligned.16x32bx2.x1.b32 [%r91], 0, {{%r0}};
        {STORED}""",
        "write of lane",
        ptxsim.Race,
    ),
    "load at the release": Case(
        f"{store()} {STORED} {load()} «{LOADED}|»", "release of .*wait::ld", ptxsim.Race
    ),
    "MMA at the release": Case(f"{mma()} «{FINISH}|»", "release of .*commit", ptxsim.Race),
    "MMA after the commit": Case(
        f"{mma()} @%first {COMMIT} «|{mma()}» {WAIT} {AFTER} {load()} {LOADED}",
        "no tcgen05.commit",
        ptxsim.Race,
    ),
    "another thread's commit": Case(
        f"setp.eq.u32 %p1, %t, «0|1»; {mma()} @%p1 {COMMIT} {WAIT} {AFTER} {load()} {LOADED}",
        "no tcgen05.commit",
        ptxsim.Race,
    ),
    "commit at exit": Case(f"@%first {COMMIT} «{WAIT}|»", "commit in flight", ptxsim.OutOfBounds),
    "overlapping sums": Case(f"{mma()} {mma('«8|4»')} {FINISH}", "column 484", ptxsim.Race),
    "sums as an operand": Case(
        f"«{copy(16)}|{mma(16)}» {mma(**HELD)} {FINISH}", "read of .*tcgen05.mma", ptxsim.Race
    ),
    "another thread's copy": Case(
        f"""setp.eq.u32 %p1, %t, 32; {copy(16)} «{BEFORE}|» bar.sync 0; {AFTER}
        {mma(**HELD, guard="%p1")} {FINISH} bar.sync 0;
        @%p1 {COMMIT} {WAIT.replace(", 0;", ", 1;")}""",
        "read of .*tcgen05.cp",
        ptxsim.Race,
    ),
    "operand in shared memory": Case(
        f"{mma()} «{FINISH}|» @%first st.shared.b32 [%tile], 0;", "being read by", ptxsim.Race
    ),
    "scales in one quarter": Case(
        "".join(store(column, "«127|%r95»") for column in range(8, 12))
        + f"{STORED} {SYNC} {scaled_mma()} {FINISH}",
        "differ between the four quarters",
    ),
    "scale type": Case(
        f"{copy()} {scaled_mma(f'«{SCALED}|{SCALED ^ 1 << 23}»')} {FINISH}",
        "ue4m3 scales",
        ptxsim.IllegalOperation,
    ),
    "sums' lanes": Case(f"{mma('«0|0x100000»')} {FINISH}", "D must start at lane 0"),
    "wgmma's descriptor": Case(
        f"«|and.b64 %d0, %d0, 0xFFFFFFFFFF;» {mma()} {FINISH}", "48..46", ptxsim.IllegalOperation
    ),
    "M": bad_form(F16 + (8 << 24), "M = 256, where cta_group::1"),
    "N": bad_form(F16 ^ 1 << 17, "N = 0"),
    "N with A in tensor memory": Case(
        f"{copy(16)} «{mma(**HELD)}|{mma(a=HELD['a'])}» {FINISH}", "of 16", ptxsim.Unsupported
    ),
    "mixed halves": bad_form(F16 | 1 << 7, "mixes f16 and bf16"),
    "reserved bit": bad_form(F16 | 1 << 23, "reserved"),
    "sums in f16": bad_form(F16 ^ 1 << 4, "sums in f16", ptxsim.Unsupported),
    "half a pair": Case(
        """mov.u32 %r1, %cluster_ctarank; setp.eq.u32 %p1, %r1, «2|1»; @%p1 bra skip;
        @%p6 tcgen05.relinquish_alloc_permit.GROUP.sync.aligned; skip:""",
        "waits for a warp of the other CTA",
        ptxsim.Deadlock,
        blocks=2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_is_enforced(name, sim_seed):
    body, report, fault, blocks = CASES[name]
    body = with_memory(body).replace("GROUP", f"cta_group::{blocks}")
    sound, faulty = (re.sub(r"«([^|]*)\|([^»]*)»", side, body) for side in (r"\1", r"\2"))
    run_body(sound, 4, blocks, "sm_100a", seed=sim_seed)
    with pytest.raises(fault, match=report):
        run_body(faulty, 4, blocks, "sm_100a", seed=sim_seed)


def test_a_pair_needs_a_cluster():
    with pytest.raises(ptxsim.IllegalOperation, match="in a cluster of 1"):
        run_body(with_memory("").replace("GROUP", "cta_group::2"), 4, 1, "sm_100a")


def test_groups_cannot_be_mixed():
    body = with_memory("").replace("GROUP", "cta_group::2", 1).replace("GROUP", "cta_group::1")
    with pytest.raises(ptxsim.Unsupported, match="may not mix"):
        run_body(body, 4, 2, "sm_100a")
