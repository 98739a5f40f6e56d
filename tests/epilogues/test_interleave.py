import pytest
import torch
from torch.nn.functional import silu

import packmul as pm
from tests.epilogues.checking import assert_same, one_architecture
from tests.reference import product, random_codes, small_integers

DTYPE = torch.float16


@pytest.mark.parametrize(("bits", "group_size", "zeros"), [(4, 32, True), (8, None, False)])
@one_architecture
def test_weights_keep_every_value(target, bits, group_size, zeros):
    options = {"bits": bits, "group_size": group_size, "zeros": zeros}
    gate, up = (random_codes(75, 200, DTYPE, seed=seed, **options) for seed in (1, 2))
    joined = pm.interleave(gate.pack(target.device), up.pack(target.device))
    dense = joined.dequantize(torch.float64).cpu()
    assert torch.equal(dense[0::2], gate.dense())
    assert torch.equal(dense[1::2], up.dense())


@one_architecture
def test_a_gated_layer(target):
    device, x = target.device, small_integers(3, 128, dtype=DTYPE) / 8
    codes = [random_codes(18, 128, DTYPE, exact=True, seed=seed) for seed in (1, 2)]
    biases = [small_integers(18, dtype=DTYPE, seed=seed) for seed in (3, 4)]
    w = pm.interleave(*(each.pack(device) for each in codes))
    y = pm.linear(x.to(device), w, pm.interleave(*biases).to(device), epilogue=pm.swiglu)
    gate, up = (product(x, each.dense(), bias) for each, bias in zip(codes, biases, strict=True))
    assert_same(y, (silu(gate) * up).float(), 1e-5)


@pytest.mark.parametrize(
    ("shape", "dim", "axis"),
    [((4,), None, 0), ((4, 5), None, 0), ((3, 4, 5), None, 1), ((3, 4), -1, 1), ((3, 4), 0, 0)],
)
def test_dense_tensors_alternate_along_their_channels(shape, dim, axis):
    gate, up = (small_integers(*shape, dtype=DTYPE, seed=seed) for seed in (1, 2))
    joined = pm.interleave(gate, up, dim=dim).movedim(axis, 0)
    assert torch.equal(joined[0::2], gate.movedim(axis, 0))
    assert torch.equal(joined[1::2], up.movedim(axis, 0))


def test_unlike_arguments():
    w = pm.quantize(torch.ones(4, 32), "int4")
    with pytest.raises(ValueError, match="must be alike"):
        pm.interleave(w, w[:2])
    with pytest.raises(ValueError, match="must be alike"):
        pm.interleave(w, pm.quantize(torch.ones(4, 32), "int8"))
    with pytest.raises(ValueError, match=r"gate is \[4\].*up is \[5\]"):
        pm.interleave(torch.ones(4), torch.ones(5))
    with pytest.raises(IndexError, match="dim is -1; a weight's rows are along -2"):
        pm.interleave(w, w, dim=-1)
    with pytest.raises(IndexError, match="dim is 1; it must be from -1 to 0"):
        pm.interleave(torch.ones(4), torch.ones(4), dim=1)
    with pytest.raises(TypeError, match="only one"):
        pm.interleave(w, torch.ones(4, 32))
    with pytest.raises(TypeError, match="up is a list"):
        pm.interleave(torch.ones(1), [1.0])
