"""A warm call skips the checks and the planning, and nothing that could have another outcome."""

import gc
import struct
import weakref
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import packmul as pm
import ptxsim
from packmul import runtime
from packmul.hardware import NAMED
from packmul.kernels import all_reduce
from packmul.kernels.gemm import base
from packmul.kernels.launch import Buffer, Recipe, Struct
from packmul.kernels.moe import routing
from packmul.ops import linear, moe, prepared
from tests.experts import Experts
from tests.reference import assert_exact, normal, random_codes, small_integers

BF16, N, K = torch.bfloat16, 32, 128


@pytest.fixture
def gpu(simulate):
    return simulate("sm_90").gpu


@pytest.fixture
def idle_gpu(gpu):
    """Its kernels do nothing, for tests that look at no result."""
    gpu.launcher = lambda binary, shape: gpu.launches.append
    return gpu


def ones(*shape, dtype=BF16, **options):
    return torch.ones(shape, dtype=dtype, **options)


def weight(*shape, **options):
    return pm.quantize(ones(*shape), "int4", **options)


def shuffled():
    codes, g_idx = torch.zeros(N, 2 * K, dtype=torch.uint8), torch.arange(2 * K) % 2
    return pm.pack(codes, "int4", scales=ones(N, 2), group_size=K, g_idx=g_idx)


def layer(**changes):
    arguments = {
        "x": ones(2, 3, K),
        "gate_up": weight(4, 2 * N, K),
        "down": weight(4, K, N),
        "expert_ids": ones(2, 3, 2, dtype=torch.int64),
        "expert_weights": ones(2, 3, 2),
    }
    return arguments | changes


CALLS = {
    "plain": lambda: {"x": ones(2, K), "w": weight(N, K), "bias": ones(N)},
    "strided": lambda: {"x": ones(K, 2).T, "w": weight(N, K), "out": ones(2, 2 * N)[:, N:]},
    "act-order": lambda: {"x": ones(2, 2 * K), "w": shuffled()},
    "fused": lambda: {
        "x": ones(2, 3, K),
        "w": weight(N, K),
        "epilogue": lambda acc, residual, gain: acc * gain + residual,
        "operands": (ones(2, 3, N), 0.5),
    },
    "fp8": lambda: {"x": ones(2, K), "w": weight(N, K, activations="fp8")},
    "quantized x": lambda: {
        "x": ones(2, K, dtype=torch.float8_e4m3fn),
        "w": weight(N, K, activations="fp8"),
        "x_scales": torch.ones(2),
    },
    "grouped": lambda: {"x": ones(2, K), "experts": weight(2, N, K), "offsets": torch.arange(2)},
    "moe": layer,
    "learning": lambda: {"x": ones(2, 3, K, requires_grad=True), "w": weight(N, K)},
    "learning gate": lambda: CALLS["learning"]() | {"epilogue": pm.swiglu},
}


def call(arguments):
    if "experts" in arguments:
        return pm.grouped_linear(**arguments)
    return pm.linear(**arguments) if "w" in arguments else pm.moe(**arguments)


@pytest.mark.parametrize("name", CALLS)
def test_a_warm_call_is_not_checked_again_and_keeps_no_tensor(idle_gpu, name):
    call(CALLS[name]())
    arguments, count = CALLS[name](), len(idle_gpu.launches)
    with (
        mock.patch.object(linear, "check_tensors", side_effect=AssertionError),
        mock.patch.object(moe, "_check_tensors", side_effect=AssertionError),
    ):
        call(arguments)
    assert len(idle_gpu.launches) == 2 * count

    prepared.forget()
    call(arguments)
    tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
    references = [weakref.ref(getattr(each, "_packed", each)) for each in tensors]
    del arguments, tensors
    gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("plain", lambda: {"batch_invariant": 0}, "batch_invariant is 0"),
        ("plain", lambda: {"config": []}, r"config is \[\]"),
        ("plain", lambda: {"epilogue": False}, "epilogue is False"),
        ("plain", lambda: {"bias": ones(N, device="meta")}, "bias is on meta"),
        ("plain", lambda: {"x": ones(2, K).to_sparse()}, "x is sparse"),
        ("plain", lambda: {"x_scales": torch.ones(1)}, "x_scales is given"),
        ("plain", lambda: {"w": weight(1, N, K)}, "for experts, call"),
        ("strided", lambda: {"x": ones(K, 2).T.requires_grad_()}, "requires grad"),
        ("act-order", lambda: {"x": ones(2, 3 * K)}, r"x has shape \[2, 384\]"),
        ("fused", lambda: {"operands": (ones(2, 3, N), "1")}, r"operands\[1\] is a str"),
        ("quantized x", lambda: {"x_scales": None}, "x_scales must say"),
        ("grouped", lambda: {"experts": weight(3, N, K)}, r"it must be \[3\]"),
        ("moe", lambda: {"down": weight(3, K, N)}, "down has 3 experts"),
        ("moe", lambda: {"batch_invariant": 0}, "batch_invariant is 0"),
        ("moe", lambda: {"round_products": 0}, "round_products is 0"),
    ],
)
def test_a_bad_call_is_refused_after_a_good_one(idle_gpu, name, change, message):
    call(arguments := CALLS[name]())
    idle_gpu.launches.clear()
    with pytest.raises((TypeError, ValueError), match=message):
        call(arguments | change())
    assert not idle_gpu.launches


def test_a_static_scale_does_not_stand_in_for_x_scales(idle_gpu):
    w = weight(N, K, activations="fp8", activation_scale=0.5)
    pm.linear(ones(2, K), w)
    with pytest.raises(TypeError, match="x_scales is given"):
        pm.linear(ones(2, K), w, x_scales=w._x_scale)


@pytest.mark.parametrize("x_scales", [None, torch.ones(2)])
def test_a_quantized_x_gives_each_weights_own_dtype(idle_gpu, x_scales):
    w = weight(N, K, activations="fp8", activation_scale=0.5)
    x = ones(2, K, dtype=torch.float8_e4m3fn)
    for dtype in (BF16, torch.float16, BF16):
        assert pm.linear(x, w.to(dtype), x_scales=x_scales).dtype == dtype


def test_a_warm_call_follows_autocast_and_grad_mode(idle_gpu):
    x, w = ones(2, K, requires_grad=True), weight(N, K)
    for _ in range(2):
        with torch.no_grad():
            assert pm.linear(x, w).dtype == BF16
            for dtype in (BF16, torch.float16):
                with torch.autocast("cpu", dtype):
                    assert pm.linear(x, w).dtype == dtype
        assert pm.linear(x, w).requires_grad


@pytest.mark.parametrize(
    ("lead", "dtype", "epilogue"),
    [((), BF16, None), ((2, 3), BF16, pm.swiglu), ((2, 3), torch.float16, pm.swiglu)],
)
def test_a_warm_call_has_the_gradients_of_the_operators(gpu, lead, dtype, epilogue):
    codes, g_idx = random_codes(N, 2 * K, dtype), torch.arange(2 * K) % 2
    w = pm.pack(codes.codes, "int4", scales=codes.scales, group_size=K, g_idx=g_idx)

    def both_passes(seed):
        given = [normal(*shape, dtype=dtype, seed=seed) for shape in [(*lead, 2 * K), (N,)]]
        x, bias = (each.requires_grad_() for each in given)
        y = pm.linear(x, w, bias, epilogue=epilogue)
        dy = normal(*y.shape[::-1], dtype=dtype, seed=seed).permute(*range(y.dim())[::-1])
        return y, *torch.autograd.grad(y, given, dy)

    both_passes(1)
    with mock.patch.object(linear, "check_tensors", side_effect=AssertionError):
        warm = both_passes(2)
    with FlopCounterMode(display=False):  # a dispatch mode has to see the operators
        torch.testing.assert_close(warm, both_passes(2), rtol=0, atol=0)


def test_a_warm_call_gives_a_quantized_x_the_gradient_of_its_scales(gpu):
    x, w = ones(2, K, dtype=torch.float8_e4m3fn), weight(N, K, activations="fp8")
    for _ in range(2):
        scales = torch.ones(2, requires_grad=True)
        pm.linear(x, w, x_scales=scales).sum().backward()
        assert scales.grad.tolist() == pytest.approx([N * K] * 2, rel=0.01)


def test_a_warm_call_runs_inside_a_transform(gpu):
    x, w = ones(2, K, requires_grad=True), weight(N, K)
    y = pm.linear(x, w)
    assert torch.vmap(lambda gain: pm.linear(x, w) * gain)(ones(1)).equal(y[None])


def test_alignment_and_overlap_are_those_of_each_call(gpu):
    codes = random_codes(K, K, BF16, exact=True)
    w, room = codes.pack("cpu"), small_integers(6 * K, dtype=BF16)
    for x_start, out_start in [(0, 3 * K), (1, 3 * K), (0, K), (0, 3 * K + 1), (0, 0)]:
        x, out = (each.view(2, K) for each in (room[x_start:][: 2 * K], room[out_start:][: 2 * K]))
        given = x.copy_(small_integers(2, K, dtype=BF16)).clone()
        assert pm.linear(x, w, out=out, config="mma tokens=8 channels=32") is out
        assert_exact(out, given, codes.dense())


@pytest.mark.parametrize("name", ["operands", "x_scales"])
def test_a_negative_view_is_not_taken_for_its_memory(gpu, name):
    """`z.conj().imag` has the address and the strides of `z.imag`, and the other sign."""
    x, w = ones(2, K, dtype=torch.float8_e4m3fn), weight(N, K, activations="fp8")
    shape, results = (2, 1 if name == "x_scales" else N), []
    z = torch.complex(torch.zeros(shape), torch.full(shape, 2.0))
    arguments = {"x_scales": torch.ones(2), "operands": (1.0,), "out_dtype": torch.float32}
    for view in (z.imag, z.conj().imag):
        given = arguments | {name: (view,) if name == "operands" else view}
        results.append(pm.linear(x, w, epilogue=torch.mul, **given).clone())
    assert results[0].all()
    assert results[1].equal(-results[0])


@pytest.mark.parametrize("n", [1, 2])
def test_a_negative_view_can_be_the_bias_or_out(gpu, n):
    x, w = ones(1, K), weight(n, K)
    z, room = torch.full((n,), 1j), torch.zeros(1, n, dtype=torch.complex64)
    for bias, expected in [(z.imag, K + 1), (z.conj().imag, K - 1)]:
        for out in (room.imag, room.conj().imag):
            assert pm.linear(x, w, bias, out=out, out_dtype=torch.float32) is out
            assert out.tolist() == [[expected] * n]


def test_a_layer_of_experts_allocates_its_result_and_one_workspace(idle_gpu):
    gate_up, down = (
        Experts(4, *shape).pack("cpu", activations="fp8") for shape in [(2 * N, K), (K, N)]
    )
    call(arguments := layer(gate_up=gate_up, down=down))
    idle_gpu.launches.clear()
    names = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **kwargs or {})

    with Watch():
        call(arguments)
    assert len(idle_gpu.launches) == 4
    assert [name for name in names if name.startswith("empty")] == ["empty_strided", "empty"]


def test_the_simulator_guards_each_temporary_of_a_workspace(gpu, monkeypatch):
    temporary = Recipe.temporary

    def a_row_short(recipe, shape, *rest):
        return temporary(recipe, (shape[0] - 1, *shape[1:]), *rest)._replace(shape=shape)

    monkeypatch.setattr(Recipe, "temporary", a_row_short)
    with pytest.raises(ptxsim.OutOfBounds):
        call(CALLS["fp8"]())


def test_calls_of_two_kinds_with_equal_fields_are_kept_apart(gpu):
    class Fill(NamedTuple):
        value: float

        def record(self, recipe, choose, x, _):
            recipe.in_torch(lambda y: y.fill_(self.value), recipe.output(x.shape, x.dtype))

    class FillNegated(Fill):
        def record(self, *arguments):
            Fill(-self.value).record(*arguments)

    inputs = ones(1), ones(1)
    assert [prepared.run(kind(3), inputs).item() for kind in (Fill, FillNegated)] == [3, -3]


def test_a_struct_is_packed_as_c_lays_it_out():
    inner = Struct("Inner", count="i64")
    outer = Struct("Outer", flag="int", data="float*", none="float*", inner="Inner[1]", last="u32")
    buffer = Buffer((1,), (1,), torch.float32, base=0)
    arguments = outer(flag=-1, data=buffer, none=None, inner=inner(count=3), last=4)
    assert arguments.fields == (struct.pack("i4x", -1), buffer, struct.pack("QqI4x", 0, 3, 4))
    assert arguments.nbytes == 40
    assert "  Inner inner[1];\n" in outer.declaration()
    with pytest.raises(TypeError, match="Inner has the fields"):
        inner(counts=3)


def test_the_structs_that_headers_declare_have_the_fields_that_python_packs():
    kernel = pm.explain(ones(1, K), weight(2, N, K))._kernel.program()
    lines = [kernel.source, all_reduce._inbox_source(2)]
    for each in (
        base.PROBLEM,
        base.INPUT_SCALES,
        routing.ROUTING,
        routing.INDICES,
        all_reduce.INBOXES,
    ):
        lines.append(Struct(f"Python{each.name}", **each.fields).declaration())
        lines.append(f"static_assert(sizeof({each.name}) == sizeof(Python{each.name}));")
        for field in each.fields:
            ours, theirs = (f"(&((({p}{each.name}*)0)->{field}))" for p in ("Python", ""))
            lines.append(f"static_assert(__INTADDR__{ours} == __INTADDR__{theirs});")
    program = runtime.Program(kernel.name, "\n".join(lines), kernel.headers)
    assert runtime.build(program, NAMED["sm_90"].capability).cubin
