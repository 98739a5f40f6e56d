"""Each kernel here is sound with the text between « and », and has one fault without it."""

import re
from typing import NamedTuple

import pytest

import ptxsim
from tests.ptxsim.probes.probe import fill_tile
from tests.ptxsim.running import run_body

pytestmark = pytest.mark.sim

WRITE, READ = "st.shared.b32 [%tile], %t;", "ld.shared.b32 %r0, [%tile];"
OPEN = "@%first mbarrier.init.shared.b64 [%barrier], 1; bar.sync 0;"
ARRIVE = "@%first mbarrier.arrive.shared.b64 _, [%barrier];"
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 %p0, [%barrier], 0; @!%p0 bra again; }"
CP_ASYNC = "@%first cp.async.cg.shared.global [%tile], [%in], 16; cp.async.commit_group;"
EXPECT = "@%first mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], 16;"
BULK_LOAD = """@%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [%tile], [%in], 16, [%barrier];"""
BULK_STORE = """@%first cp.async.bulk.global.shared::cta.bulk_group [%out], [%tile], 16;
    cp.async.bulk.commit_group;"""
STORED = "cp.async.bulk.wait_group.read 0;"
MEET = "barrier.cluster.arrive; barrier.cluster.wait;"
REMOTE_READ = """mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1;
    mapa.shared::cluster.u32 %r1, %tile, %r1; ld.shared::cluster.b32 %r0, [%r1];"""
TILE = fill_tile(1024, 0) + "mov.b64 %d0, 0x0000001000080040;"  # a descriptor of its start
WGMMA = """wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
    {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, %d0, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;"""
FENCE, RETIRE = "wgmma.fence.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"


class Case(NamedTuple):
    body: str
    report: str
    fault: type[ptxsim.Fault] = ptxsim.Race
    warps: int = 1
    cluster: int = 1


CASES = {
    "read after write": Case(f"@%p6 {WRITE} «bar.sync 0;» @%p7 {READ}", "shared byte 0", warps=2),
    "write after write": Case(f"@%p6 {WRITE} «bar.sync 0;» @%p7 {WRITE}", "being written", warps=2),
    "writes that agree": Case(
        "mov.b32 %r0, %t; «mov.b32 %r0, 7;» st.shared.b32 [%tile], %r0;", "being written", warps=2
    ),
    "write after an arrival": Case(
        f"{OPEN} @%p6 {WRITE} {ARRIVE} «@%p6 bra done;» @%p6 {WRITE} {WAIT} @%p7 {READ} done:",
        "shared byte 0",
        warps=2,
    ),
    "relaxed arrival": Case(
        f"""{OPEN} @%p6 {WRITE} «fence.acq_rel.cta;»
        @%first mbarrier.arrive.relaxed.cta.shared.b64 _, [%barrier]; {WAIT} @%p7 {READ}""",
        "has not been released",
        warps=2,
    ),
    "wait by token": Case(
        f"""@%first mbarrier.init.shared.b64 [%barrier], 64; bar.sync 0; @%p6 {WRITE}
        mbarrier.arrive.shared.b64 %d0, [%barrier];
        «again: mbarrier.try_wait.shared.b64 %p0, [%barrier], %d0, 100; @!%p0 bra again;»
        @%p7 {READ}""",
        "shared byte 0",
        warps=2,
    ),
    "cp.async": Case(f"{CP_ASYNC} «cp.async.wait_group 0;» {READ}", "in use by a cp.async"),
    "cp.async's latest group": Case(
        f"{CP_ASYNC} «cp.async.commit_group;» cp.async.wait_group 1; {READ}", "in use by a cp.async"
    ),
    "another warp's cp.async": Case(
        f"{CP_ASYNC} cp.async.wait_all; «bar.sync 0;» @%p7 {READ}", "cp.async", warps=2
    ),
    "cp.async's proxy": Case(
        f"""{TILE} {OPEN} {CP_ASYNC} @%first cp.async.mbarrier.arrive.noinc.shared.b64 [%barrier];
        {WAIT} «fence.proxy.async.shared::cta;» {FENCE} {WGMMA} {RETIRE}""",
        "no fence.proxy.async since the write by a cp.async",
        warps=4,
    ),
    "atomics' start": Case(
        f"@%p6 {WRITE} «bar.sync 0;» red.shared.add.u32 [%tile], 1;", "shared byte 0", warps=2
    ),
    "atomics' end": Case(
        f"red.shared.add.u32 [%tile], 1; «bar.sync 0;» {READ}", "being updated by warp", warps=2
    ),
    "bulk load": Case(f"{OPEN} {EXPECT} {BULK_LOAD} «{WAIT}» {READ}", "completes on the mbarrier"),
    "bulk load at exit": Case(
        f"{OPEN} {EXPECT} {BULK_LOAD} «{WAIT}»", "exits with a copy in flight", ptxsim.OutOfBounds
    ),
    "proxy fence": Case(
        f"{WRITE} «fence.proxy.async;» {BULK_STORE} {STORED}", "no fence.proxy.async"
    ),
    "bulk store's source": Case(
        f"{BULK_STORE} «{STORED}» {WRITE} {STORED}", "being read by a bulk store"
    ),
    "bulk store at exit": Case(f"{BULK_STORE} «{STORED}»", "may have exited", ptxsim.OutOfBounds),
    "another CTA's write": Case(
        f"""{WRITE} «fence.acq_rel.cluster;» barrier.cluster.arrive.relaxed; barrier.cluster.wait;
        {REMOTE_READ} {MEET}""",
        "has not been released",
        cluster=2,
    ),
    "another CTA's exit": Case(
        f"{MEET} {REMOTE_READ} «{MEET}»", "exited", ptxsim.OutOfBounds, cluster=2
    ),
    "mbarrier's set-up": Case(
        f"@%first mbarrier.init.shared.b64 [%barrier], 1; «bar.sync 0;» {ARRIVE} {WAIT}",
        "the mbarrier at shared byte 32768 of CTA 0 .*initialised",
        ptxsim.BarrierMisuse,
        warps=2,
    ),
    "mbarrier's bytes": Case(
        f"{OPEN} «mbarrier.inval.shared.b64 [%barrier];» st.shared.b32 [%barrier], %t;",
        "still in use by .*mbarrier.init",
    ),
    "cluster wait": Case(
        "«barrier.cluster.arrive;» barrier.cluster.wait;",
        "wait without an arrival",
        ptxsim.BarrierMisuse,
        cluster=2,
    ),
    "cluster arrival": Case(
        f"barrier.cluster.arrive; «barrier.cluster.wait;» {MEET}",
        "second arrival",
        ptxsim.BarrierMisuse,
        cluster=2,
    ),
    "wgmma's fence": Case(
        f"{TILE} «{FENCE}» {WGMMA} {RETIRE}", "no wgmma.fence", ptxsim.RegisterHazard, warps=4
    ),
    "wgmma's accumulator": Case(
        f"{TILE} {FENCE} {WGMMA} «{RETIRE}» add.f32 %r8, %r0, %r0; {RETIRE}",
        "%r0 is read while it is an accumulator",
        ptxsim.RegisterHazard,
        warps=4,
    ),
    "wgmma's operand A": Case(
        f"{TILE} {FENCE} {WGMMA} «{RETIRE}» mov.b32 %r4, 0; {RETIRE}",
        "%r4 is overwritten while it is operand A",
        ptxsim.RegisterHazard,
        warps=4,
    ),
    "wgmma's operand B": Case(
        f"{TILE} {FENCE} {WGMMA} «{RETIRE}» bar.sync 0; @%first {WRITE} {RETIRE}",
        "being read by a wgmma of warpgroup 0",
        warps=4,
    ),
    "wgmma's descriptor": Case(
        f"{TILE} @%p7 add.u64 %d0, %d0, 1; «@%p7 sub.u64 %d0, %d0, 1;» {FENCE} {WGMMA} {RETIRE}",
        "the warps of a warpgroup differ",
        ptxsim.IllegalOperation,
        warps=4,
    ),
    "a barrier for each lane": Case(
        """mad.lo.u32 %r0, %t, 8, %tile; mbarrier.init.shared.b64 [%r0], 1;
        @!%first mbarrier.arrive.shared.b64 _, [%r0]; «@%first mbarrier.arrive.shared.b64 _, [%r0];»
        again: mbarrier.test_wait.parity.shared.b64 %p0, [%r0], 0; @!%p0 bra again;""",
        "waits for the mbarrier at shared byte 0 ",
        ptxsim.Deadlock,
    ),
    "mbarrier's arrival": Case(
        f"{OPEN} «{ARRIVE}» {WAIT}",
        r"warp 0 of CTA 0 waits for the mbarrier at shared byte 32768 of CTA 0 "
        r"\(phase 0, 1 of 1 arrivals and 0 bytes pending\): mbarrier.try_wait\S* at PTX line \d+",
        ptxsim.Deadlock,
    ),
    "mbarrier's byte count": Case(
        f"{OPEN} {EXPECT} «{BULK_LOAD}» {WAIT}", "16 bytes pending", ptxsim.Deadlock
    ),
    "named barrier's arrival": Case(
        "@%p6 bar.sync 3, 64; «@%p7 bar.arrive 3, 64;» bar.sync 0;",
        r"warp 0 of CTA 0 waits for barrier 3 of CTA 0 \(expects 64 threads; warps \[0\] have",
        ptxsim.Deadlock,
        warps=2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_synchronisation_is_needed_and_enough(name, sim_seed):
    body, report, fault, warps, cluster = CASES[name]
    sound, faulty = re.sub("[«»]", "", body), re.sub("«[^»]*»", "", body)
    for seed in range(sim_seed, sim_seed + 4):
        run_body(sound, warps, cluster, seed=seed)
        with pytest.raises(fault, match=report):
            run_body(faulty, warps, cluster, seed=seed)
