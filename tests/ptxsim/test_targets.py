"""ptxsim refuses an instruction for just those targets for which ptxas does."""

import re
import subprocess

import pytest

import ptxsim
from tests.ptxsim.probes.probe import kernel_around, vector

triton = pytest.importorskip("triton")

pytestmark = pytest.mark.sim

MMA = f"{vector(0, 4)}, {vector(4, 4)}, {vector(8, 2)}, {vector(0, 4)}"
TARGETS = "86 89 90 90a 100 100a 100f 103a 110a 120 120a 120f 121a"
TCGEN05 = "tcgen05.mma.cta_group::1.kind::{} [%r0], %d0, %d1, %r1, {}%p0;".format
COPY = "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
STATEMENTS = [
    "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%tile], 32;",
    "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r1];",
    "tcgen05.fence::after_thread_sync;",
    "tcgen05.cp.cta_group::1.128x128b [%r0], %d0;",
    TCGEN05("f16", f"{vector(4, 4)}, "),
    TCGEN05("i8", ""),
    TCGEN05("mxf8f6f4.block_scale", "[%r2], [%r3], "),
    TCGEN05("mxf4.block_scale.scale_vec::2X", "[%r2], [%r3], "),
    TCGEN05("mxf4nvf4.block_scale.block16", "[%r2], [%r3], "),
    f"{COPY}.cta_group::1 [%tile], [%map, {{%r0}}], [%barrier];",
    f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32 {MMA};",
    f"mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e3m2.f32 {MMA};",
    "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0 "
    f"{MMA}, %r10, {{0, 0}}, %r11, {{0, 0}};",
    "ldmatrix.sync.aligned.m8n16.x1.shared.b8x16.b4x16_p64 {%r0}, [%tile];",
    "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %r0, %r1; }",
    "cvt.rn.f16x2.e3m2x2 %r0, %h0;",
    "cvt.rp.satfinite.ue8m0x2.f32 %h0, %r0, %r1;",
    "fma.rn.f32x2 %d0, %d1, %d2, %d3;",
    "max.f32 %r0, %r1, %r2, %r3;",
    "wgmma.fence.sync.aligned;",
    "setmaxnreg.dec.sync.aligned.u32 24;",
]


def module(statements, target):
    ptx = kernel_around("\n".join(statements), target=target).replace(
        ".version 8.7", ".version 9.0"
    )
    return ptx.replace("map[128])", "map[128]) .maxntid 128")


def is_accepted(statement, target):
    try:
        ptxsim.parse(module([statement], target))
    except ptxsim.Unsupported as refusal:
        if "needs sm_" not in str(refusal):
            raise
        return False
    return True


@pytest.mark.parametrize("target", [f"sm_{name}" for name in TARGETS.split()])
def test_the_assembler_agrees(target, tmp_path):
    source = tmp_path / "kernel.ptx"
    source.write_text(module(STATEMENTS, target))
    ptxas = triton.knobs.nvidia.ptxas_blackwell.path
    command = [ptxas, f"--gpu-name={target}", source, "-o", tmp_path / "kernel.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    lines = source.read_text().splitlines()
    refused = {lines[int(number) - 1].strip() for number in re.findall(r"line (\d+); error", log)}
    assert refused == {text for text in STATEMENTS if not is_accepted(text, target)}, log
