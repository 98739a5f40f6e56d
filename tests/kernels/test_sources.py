"""The matmul's CUDA stays readable: its parameters are explained, and its parts stay apart."""

import re
from dataclasses import replace

import pytest
import torch

from packmul.hardware import NAMED
from packmul.kernels import Config, describe
from packmul.kernels.gemm.base import INPUT_SCALES, PROBLEM
from packmul.kernels.moe.routing import INDICES, ROUTING
from packmul.kernels.sources import headers
from packmul.runtime import Program, build
from packmul.runtime.compiler import _compile
from tests.epilogues.checking import Problem, fused_types
from tests.kernels.test_compile import USUAL, types_for

HEADERS = dict(headers())
EXAMPLE = describe(
    Config.parse("wgmma tokens=128 channels=128 strips=2 persistent"), USUAL, NAMED["sm_90"]
)
HOPPER_FILES = {
    "gemm/sm90.cuh",
    "gemm/params.cuh",
    "gemm/scheduler.cuh",
    "gemm/loaders.cuh",
    "gemm/reduce.cuh",
    "epilogue/plain.cuh",
}


def defined(source):
    """Returns the C++ type or the keyword, and the value, of each name at the margin of a line."""
    source = re.sub(r" *//.*", "", source)
    names = {name: ("define", value) for name, value in re.findall(r"#define (\w+) ?(.*)", source)}
    for kind, rest in re.findall(r"(?m)^(?:constexpr (\w+)|using) (.*);", source):
        names |= {name: (kind, value) for name, value in re.findall(r"(\w+) = ([^,]+)", rest)}
    return names


def declared():
    (block,) = re.findall(r"(?s)#ifndef GENERATED\n(.*?)#endif", HEADERS["gemm/params.cuh"])
    return block


def test_params_declares_just_what_python_defines():
    problem = Problem(torch.device("cpu"), 2, 16)
    traced = fused_types(problem.x, problem.w, None, torch.relu)
    kernels = [
        describe(Config.parse(text), types, replace(NAMED[arch], bounds_waits=True))
        for arch, text, types in [
            ("sm_80", "mma tokens=8 channels=64", traced),
            ("sm_80", "mma tokens=8 channels=64", types_for("sm_80", "fp8", "fp8")),
            ("sm_90", "wgmma tokens=256 channels=128", USUAL),
            ("sm_90", "wgmma tokens=8 channels=64", types_for("sm_90", "int4", "int8")),
            ("sm_100", "tcgen05 tokens=16 channels=128 strips=2", USUAL),
            ("sm_120", "mma_scaled tokens=8 channels=64", types_for("sm_120", "nvfp4", "nvfp4")),
            ("sm_120", "mma tokens=8 channels=64", types_for("sm_120", "nvfp4", "nvfp4")),
        ]
    ]
    generated = {
        (name, kind)
        for kernel in kernels
        for name, (kind, _) in defined(kernel.program().source).items()
    }
    explained = {(name, kind) for name, (kind, _) in defined(declared()).items()}
    assert generated == explained | {("GENERATED", "define")}


def test_the_example_values_are_those_of_a_real_kernel():
    real, example = defined(EXAMPLE.program().source), defined(declared())
    assert str(EXAMPLE.config) in HEADERS["gemm/params.cuh"]
    assert {name for name in real if real[name] != example.get(name)} == {"GENERATED"}


def test_every_parameter_is_explained():
    lines = re.findall(r"(?m)^(?:constexpr|using|#define) .*", declared())
    assert len(lines) > 60
    assert [line for line in lines if " // " not in line] == []


@pytest.mark.parametrize(
    ("packer", "header"),
    [
        (PROBLEM, "gemm/params.cuh"),
        (INPUT_SCALES, "gemm/params.cuh"),
        (ROUTING, "moe/routing.cuh"),
        (INDICES, "moe/routing.cuh"),
    ],
)
def test_arguments_are_packed_as_they_are_declared(packer, header):
    (body,) = re.findall(rf"(?s)struct {packer.name} {{\n(.*?)\n(?:\n|}})", HEADERS[header])
    members = re.findall(r"(?m)^  (\S.*?) (\w+(?:, \w+)*);", body)
    fields = [(name, kind) for kind, names in members for name in names.split(", ")]
    assert fields == list(packer.fields.items())


@pytest.mark.parametrize("entry", ["sm80", "sm90", "sm100", "sm120"])
def test_an_entry_file_parses_alone(entry):
    program = Program(entry, HEADERS[f"gemm/{entry}.cuh"], headers())
    options = ["--std=c++20", "--gpu-architecture=compute_90", "--fdevice-syntax-only"]
    assert b"error" not in _compile(program, options)


def test_the_plain_hopper_kernel_needs_six_files_beside_the_ptx_wrappers():
    few = tuple(each for each in headers() if each[0] in HOPPER_FILES or each[0][:4] == "ptx/")
    assert build(replace(EXAMPLE.program(), headers=few), (9, 0)).is_clean


def test_no_epilogue_knows_how_k_is_split():
    knowing = {name for name, text in headers() if re.search("kSplit|split_rank|kParts", text)}
    assert {"gemm/reduce.cuh", "gemm/scheduler.cuh"} <= knowing
    assert [name for name in knowing if not name.startswith("gemm/")] == []


def test_no_kernel_has_static_shared_memory():
    """Loading a kernel allows it all shared memory as dynamic, which the driver would refuse."""
    assert [name for name, text in headers() if re.search("(?<!extern )__shared__", text)] == []
