"""The small kernels of a decode step, against float64."""

from typing import NamedTuple

import pytest
import torch

from packmul.hardware import NAMED
from packmul.kernels.launch import Launch
from packmul.kernels.step.attention import AttentionCall
from packmul.kernels.step.norm import NormCall
from packmul.ops import prepared


def normal(*shape, dtype, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def rms_norm(x, gain, call):
    scale = (x.square().mean(-1, keepdim=True) + call.epsilon).rsqrt()
    return x * scale * (gain.double() + call.gain_offset)


def run(target, call, inputs):
    """Returns the call's results, and its inputs as they are afterwards."""
    inputs = [x if x is None else x.to(target.device, copy=True) for x in inputs]
    target.gpu.fence()  # the kernels read some inputs early
    results = prepared.run(call, inputs)
    results = results if isinstance(results, tuple) else [results]
    return [y.cpu() for y in results], [x if x is None else x.cpu() for x in inputs]


def assert_close(y, wanted, roundings=1):
    unit = torch.finfo(y.dtype).eps * roundings
    torch.testing.assert_close(y.double(), wanted, rtol=unit, atol=unit * wanted.std().item())


class Case(NamedTuple):
    call: AttentionCall
    length: int
    capacity: int
    padding: tuple[int, ...] = (0,)
    heads: tuple[int, int] = (4, 1)
    width: int = 32
    dtype: torch.dtype = torch.bfloat16
    extras: bool = False  # norms and sinks
    rotates: bool = True

    def inputs(self):
        (heads, key_heads), batch, width, dtype = (
            self.heads,
            len(self.padding),
            self.width,
            self.dtype,
        )
        new = [
            normal(batch, n * width, dtype=dtype, seed=i)
            for i, n in enumerate([heads, key_heads, key_heads])
        ]
        cache = normal(2, batch, self.capacity, key_heads, width, dtype=dtype, seed=3)
        cache[:, :, self.length - 1 :] = torch.nan
        for row, padding in enumerate(self.padding):
            cache[:, row, :padding] = torch.nan
        angles = normal(self.capacity, width // 2, dtype=torch.float32, seed=4)
        rotations = torch.cat([angles.cos(), angles.sin()], -1) if self.rotates else None
        counts = [torch.tensor(x, dtype=torch.int32) for x in ([self.length], self.padding)]
        extras = [
            normal(n, dtype=dtype, seed=5 + i) / 2 for i, n in enumerate([width, width, heads])
        ]
        return [*new, *cache, *counts, rotations, *(extras if self.extras else [None] * 3)]

    def check(self, target):
        call, column, inputs = self.call, self.length - 1, self.inputs()
        (y,), after = run(target, call, inputs)
        q, k, v = (x.double().unflatten(-1, (-1, self.width)) for x in inputs[:3])
        rotations, query_gain, key_gain, sinks = inputs[7:]
        if self.extras:
            q, k = rms_norm(q, query_gain, call), rms_norm(k, key_gain, call)
        if self.rotates:
            cos, sin = rotations[column - torch.tensor(self.padding), None].double().chunk(2, -1)
            halves = [x.chunk(2, -1) for x in (q, k)]
            q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)
        for cache, old, new in zip(after[3:5], inputs[3:5], (k, v), strict=True):
            assert_close(cache[:, column], new)
            old[:, column] = cache[:, column]
            assert cache.view(torch.int16).equal(old.view(torch.int16))

        for row, padding in enumerate(self.padding):
            first = max(padding, self.length - (call.window or self.length))
            group = self.heads[0] // self.heads[1]
            keys, values = (
                x[row, first : self.length].double().repeat_interleave(group, 1) for x in after[3:5]
            )
            scores = torch.einsum("hd,thd->ht", q[row].to(self.dtype).double(), keys) * call.scale
            if call.softcap:
                scores = (scores / call.softcap).tanh() * call.softcap
            if self.extras:
                scores = torch.cat([scores, sinks.double()[:, None]], -1)
            weights = scores.softmax(-1)[:, : len(keys)]
            assert_close(y[row], torch.einsum("ht,thd->hd", weights, values).flatten(), 2)
        return y


_PLAIN = AttentionCall(0.2)
_ODD = AttentionCall(0.2, window=70, softcap=3.0, epsilon=1e-2, gain_offset=1.0)


@pytest.mark.parametrize(
    "case",
    [
        Case(_PLAIN, 1, 1),
        Case(_PLAIN, 33, 33, rotates=False),
        Case(_ODD, 90, 100, (0, 89, 41), (18, 2), 80, torch.float16, extras=True),
    ],
    ids=["first", "full", "odd"],
)
def test_attention(kernel_target, case):
    case.check(kernel_target)


@pytest.mark.parametrize(
    ("arch", "sms", "launches"),
    [("sm_80", 10, [(10, 1), (4, 1)]), ("sm_90", 1, [(1, 1)]), ("sm_90", 6, [(4, 4)])],
)
def test_keys_are_divided(simulate, arch, sms, launches):
    target = simulate(arch, sms)
    Case(_PLAIN, 600, 4000, extras=True).check(target)
    assert [(x.shape.blocks, x.shape.cluster) for x in target.gpu.launches] == launches


def test_several_clusters_for_a_head(simulate):
    target = simulate("sm_90", 16)
    Case(_PLAIN, 200, 20000, extras=True).check(target)
    assert [(x.shape.blocks, x.shape.cluster) for x in target.gpu.launches] == [(16, 8), (4, 1)]


@pytest.mark.parametrize("kernel_target", ["gpu", "gpu-sm80"], indirect=True)
@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(_PLAIN, 2100, 4096, (0,), (32, 8), 128),
        Case(_PLAIN, 30000, 32768, (5,), (32, 4), 128, extras=True),
        Case(_PLAIN, 500, 512, tuple(range(40)), (14, 2), 64, torch.float16),
        Case(_ODD._replace(window=1024), 3000, 4096, (0, 2500), (8, 4), 256, extras=True),
    ],
    ids=["llama", "long", "batch", "wide"],
)
def test_attention_of_real_sizes(kernel_target, case):
    assert case.check(kernel_target).equal(case.check(kernel_target))


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@pytest.mark.parametrize("width", [128, 256])
def test_attention_does_not_spill(arch, width):
    inputs = prepared.describe(Case(_PLAIN, 1, 512, heads=(8, 1), width=width).inputs())
    step = prepared.record(_PLAIN, NAMED[arch], None, inputs).steps[0]
    assert isinstance(step, Launch)
    assert step.kernel.binary().is_clean


@pytest.mark.parametrize("is_around", [False, True])
def test_norm(kernel_target, is_around):
    call, dtype = NormCall(1e-2, gain_offset=float(is_around), multiplier=0.7), torch.float16
    result, residual = (300 * normal(2, 1100, dtype=dtype, seed=seed) for seed in (0, 1))
    gain, result_gain = (normal(1100, dtype=dtype, seed=seed) for seed in (2, 3))
    inputs = [result, gain, None, result_gain] if is_around else [result, gain, residual, None]
    (hidden, x), _ = run(kernel_target, call, [*inputs, None, None])
    if is_around:
        assert_close(hidden, 0.7 * rms_norm(result.double(), result_gain, call))
    else:
        assert_close(hidden, residual.double() + 0.7 * result.double())
    assert_close(x, rms_norm(hidden.double(), gain, call))


@pytest.mark.parametrize("renormalizes", [False, True])
def test_routing(kernel_target, renormalizes):
    call, dtype = NormCall(1e-5, top_k=5, renormalizes=renormalizes), torch.bfloat16
    shapes = [(2, 64), (64,), (35, 64), (35,)]
    result, gain, router, bias = (normal(*x, dtype=dtype, seed=i) / 2 for i, x in enumerate(shapes))
    router[[33, 1]], bias[[33, 1]] = router[7].clone(), 3  # a tie, among the best
    (_, _, ids, weights), _ = run(kernel_target, call, [result, gain, None, None, router, bias])
    logits = rms_norm(result.double(), gain, call) @ router.double().T + bias.double()
    wanted = logits.sort(descending=True, stable=True).indices[:, :5]
    assert ids.tolist() == wanted.tolist()
    shares = logits.softmax(-1).gather(1, wanted)
    assert_close(weights, shares / shares.sum(-1, keepdim=True) if renormalizes else shares, 30)
