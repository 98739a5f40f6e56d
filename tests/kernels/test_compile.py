"""What the planner picks compiles for each architecture without spills or serialised wgmma."""

import re
from dataclasses import replace

import pytest
import torch

from packmul import planner, swiglu
from packmul.formats import get_activations
from packmul.hardware import NAMED
from packmul.kernels import Config, Epilogue, Infeasible, Types, describe
from packmul.kernels.moe.routing import Grouping
from packmul.layouts.tiles import TiledLayout
from packmul.ops.matmul import request_for
from packmul.runtime import build
from packmul.weight.create import make_scheme
from tests.epilogues.checking import Problem, fused_types
from tests.kernels.sass import Instruction, disassemble, loads_at_releases, overwritten_operands

BF16, FP16 = torch.bfloat16, torch.float16
USUAL = Types(make_scheme("int4", 128, BF16, True), BF16, BF16, Epilogue(BF16))
HUNGRIEST = Types(
    make_scheme("int8", 32, torch.float32, False),
    FP16,
    torch.float32,
    Epilogue(torch.float32, aligned=False),
)


def types_for(arch, format, activations):
    scheme = make_scheme(format, "auto", BF16, True, activations=get_activations(activations)[0])
    layout = TiledLayout.on(NAMED[arch], scheme, 4096, 4096)
    return request_for(NAMED[arch], layout, 256, BF16, None, Epilogue(BF16)).types


@pytest.mark.parametrize("arch", NAMED)
@pytest.mark.parametrize("types", [USUAL, HUNGRIEST], ids=["usual", "hungriest"])
@pytest.mark.parametrize("m", [1, 64, 4096])
def test_favourites(arch, types, m):
    binary = planner.favourite(planner.Request(NAMED[arch], types, m, 8192, 8192)).binary()
    assert binary.is_clean, binary.log


@pytest.mark.parametrize("m", [16, 32, 96, 128, 176, 256, 512])
@pytest.mark.parametrize("shape", [(6144, 4096), (28672, 4096), (4096, 14336)])
def test_favourites_for_a_model_on_sm90(shape, m):
    binary = planner.favourite(planner.Request(NAMED["sm_90"], USUAL, m, *shape)).binary()
    assert binary.is_clean, binary.log


@pytest.mark.parametrize("m", [64, 4096])
@pytest.mark.parametrize("format", ["int3", "fp8", "nvfp4", "nf4"])
def test_favourites_for_other_formats_on_sm90(format, m):
    types = USUAL._replace(scheme=make_scheme(format, "auto", BF16, True))
    binary = planner.favourite(planner.Request(NAMED["sm_90"], types, m, 8192, 8192)).binary()
    assert binary.is_clean, binary.log


@pytest.mark.parametrize("arch", NAMED)
@pytest.mark.parametrize(
    "text", ["mma tokens=64 channels=256 strips=2", "cublas tokens=8 channels=16"]
)
def test_pipelines_that_every_card_has(arch, text):
    binary = describe(Config.parse(text), USUAL, NAMED[arch]).binary()
    assert binary.is_clean, binary.log


@pytest.mark.parametrize(
    ("text", "old", "new", "complaint"),
    [
        ("mma tokens=64 channels=128", "kOccupancy = 1", "kOccupancy = 4", "bytes spill"),
        ("wgmma tokens=128 channels=128", "kOccupancy = 1", "kOccupancy = 2", "C75"),
    ],
)
def test_too_few_registers_are_noticed(text, old, new, complaint):
    program = describe(Config.parse(text), USUAL, NAMED["sm_90"]).program()
    assert old in program.source
    starved = type(program)(program.name, program.source.replace(old, new), program.headers)
    binary = build(starved, (9, 0))
    assert not binary.is_clean
    assert complaint in binary.log


@pytest.mark.parametrize(
    ("arch", "format", "activations", "m", "experts"),
    [
        ("sm_90", "int4", "fp8", 64, 0),
        ("sm_90", "int4", "fp8", 4096, 0),
        ("sm_90", "int4", "fp8_folded", 1, 0),
        ("sm_90", "int4", "fp8_folded", 4096, 0),
        ("sm_90", "fp8", "fp8", 64, 0),
        ("sm_90", "fp8", "fp8", 128, 0),
        ("sm_90", "fp8", "fp8", 4096, 0),
        ("sm_90", "mxfp4", "fp8", 4096, 0),
        ("sm_90", "int8", "int8", 4096, 0),
        ("sm_89", "int4", "fp8", 512, 0),
        ("sm_80", "int8", "int8", 512, 0),
        ("sm_90", "int4", None, 8192, 128),
        ("sm_90", "mxfp4", None, 512, 32),
        ("sm_80", "int4", None, 512, 32),
    ],
)
def test_favourites_in_8_bits_and_for_experts(tmp_path, arch, format, activations, m, experts):
    scheme = make_scheme(format, "auto", BF16, True, activations=get_activations(activations)[0])
    grouping = Grouping(experts, gathers=True) if experts else None
    layout = TiledLayout.on(NAMED[arch], scheme, 4096, 4096)
    request = request_for(NAMED[arch], layout, m, BF16, None, Epilogue(BF16), grouping=grouping)
    binary = planner.favourite(request).binary()
    assert binary.is_clean, binary.log
    instructions = disassemble(binary, tmp_path)
    assert any("MMA" in line.text for line in instructions)
    assert not overwritten_operands(instructions)


@pytest.mark.parametrize(
    ("m", "n", "gated", "experts"),
    [
        (4096, 4096, False, 0),
        (4096, 28672, True, 0),
        (512, 6144, False, 0),
        (256, 28672, False, 0),
        (128, 28672, True, 0),
        (65536, 1536, True, 128),
    ],
)
def test_block_fp8_is_transposed_for_many_tokens(tmp_path, m, n, gated, experts):
    kind = get_activations("fp8", "group")[0]
    scheme = make_scheme("fp8", 128, torch.float32, True, activations=kind)
    layout, problem = TiledLayout(scheme, n, 4096, arrangement="blocks"), Problem("cpu", 2, 16)
    epilogue = fused_types(problem.x, problem.w, None, swiglu).epilogue if gated else Epilogue(BF16)
    grouping = Grouping(experts, gathers=True) if experts else None
    request = request_for(NAMED["sm_90"], layout, m, BF16, None, epilogue, grouping=grouping)
    kernel = planner.favourite(request)
    assert kernel.config.transposed
    assert kernel.binary().is_clean, kernel.binary().log
    # Only the two scales of the next stage's tokens may still be on their way.
    assert max(loads_at_releases(disassemble(kernel.binary(), tmp_path))) <= 2


@pytest.mark.parametrize("rows", [4, 32])
def test_whole_sums_of_experts_are_not_serialised(rows):
    scheme = make_scheme("int8", None, BF16, True, activations=get_activations("int8")[0])
    layout, plain = TiledLayout(scheme, 2048, 768), Epilogue(torch.float32)
    request = request_for(
        NAMED["sm_90"], layout, 128 * rows, BF16, None, plain, False, Grouping(128)
    )
    assert request.types.whole_sums
    binary = planner.favourite(request).binary()
    assert binary.is_clean, binary.log


def test_a_cta_whose_threads_have_all_registers_is_offered_no_reallocation():
    types = types_for("sm_90", "int4", "fp8")
    with pytest.raises(Infeasible, match="more registers than a thread can have"):
        describe(Config.parse("wgmma tokens=256 channels=64"), types, NAMED["sm_90"])


@pytest.mark.parametrize(("tokens", "grouped"), [(144, False), (160, True)])
def test_slices_of_unequal_length_are_known_to_spill(tokens, grouped):
    types = types_for("sm_90", "fp8", "fp8")._replace(grouped=grouped)
    kernel = describe(Config("wgmma", tokens, 192, persistent=True), types, NAMED["sm_90"])
    assert kernel.may_spill
    assert not kernel.binary().is_clean
    request = planner.Request(NAMED["sm_90"], types, 8192, 4096, 4096, False, Grouping(8))
    assert kernel not in planner.ranking(request if grouped else request._replace(grouping=None))


def test_a_load_over_a_wgmma_in_flight_is_noticed():
    multiply = "QGMMA.64x64x32.F32.E4M3.E4M3 R24, R56, gdesc[UR16], R24, gsb0"
    texts = multiply, "LDS.128 R56, [R109+0x600]", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    multiply, load, wait = (Instruction(text, 7, 0) for text in texts)
    assert overwritten_operands([multiply, load, wait]) == [load.text]
    assert not overwritten_operands([multiply, wait, load])
    again = Instruction("BRA 0x0", 7, 0, is_predicated=True)
    assert overwritten_operands([load, wait, multiply, again]) == [load.text]


@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("tile", ["112 channels=128", "64 channels=256 strips=2"])
def test_mma_releases_no_stage_with_a_load_in_flight(tmp_path, arch, tile):
    binary = describe(Config.parse(f"mma tokens={tile}"), USUAL, NAMED[arch]).binary()
    assert set(loads_at_releases(disassemble(binary, tmp_path))) == {0}


def test_a_release_before_the_loops_branch_is_noticed(tmp_path):
    sound = describe(Config.parse("mma tokens=112 channels=128"), USUAL, NAMED["sm_120"]).program()
    headers = dict(sound.headers)
    loop = re.sub(r"if \(.*\) release\(\);", "", headers["gemm/mma_sync.cuh"])
    headers["gemm/mma_sync.cuh"] = loop.replace("me, activations);", "me, activations), release();")
    hasty = build(replace(sound, headers=tuple(headers.items())), (12, 0))
    assert any(loads_at_releases(disassemble(hasty, tmp_path)))


@pytest.mark.parametrize(
    ("arch", "format", "name", "m", "grouping"),
    [
        ("sm_120", "nvfp4", "nvfp4", 4096, None),
        ("sm_120", "mxfp8", "mxfp8", 4096, None),
        ("sm_120", "mxfp4", "mxfp8", 2048, Grouping(32)),
        ("sm_121", "mxfp4", "mxfp4", 64, None),
        ("sm_121", "nvfp4", "nvfp4", 1, None),
    ],
)
def test_block_scaled_favourites(arch, format, name, m, grouping):
    scheme = make_scheme(format, "auto", BF16, True, activations=get_activations(name)[0])
    layout = TiledLayout.on(NAMED[arch], scheme, 8192, 8192)
    kernel = planner.favourite(
        request_for(NAMED[arch], layout, m, BF16, None, Epilogue(BF16), grouping=grouping)
    )
    assert kernel.config.pipeline == "mma_scaled"
    assert kernel.memory.nbytes <= 99 << 10
    assert f".target {arch}a" in kernel.binary().ptx
    assert kernel.binary().is_clean, kernel.binary().log
