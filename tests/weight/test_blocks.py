"""FP8 weights whose rows share their scales store each of them once, on a GPU."""

import pickle

import pytest
import torch

import packmul as pm
from packmul.weight.stacking import stack_in_chunks
from tests.kernels.test_eight_bits import block_fp8
from tests.reference import normal

OPTIONS = {"activations": "fp8", "activation_scale": "group"}


def in_blocks(w):
    return w._layout.arrangement == "blocks"


def by_row(n, k, device):
    return pm.quantize(
        normal(n, k, dtype=torch.float32).to(device), "fp8", group_size=128, **OPTIONS
    )


def values(w):
    return w.dequantize(torch.float64).cpu()


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu":
        return request.getfixturevalue("cuda")
    return request.getfixturevalue("simulate")("sm_90").device


def test_a_weight_in_blocks_is_within_one_percent_of_its_codes(device):
    w, dense = block_fp8(256, 4096, device=device)
    assert in_blocks(w)
    assert w.nbytes <= 1.01 * dense.numel()
    assert values(w).equal(dense)
    assert not in_blocks(by_row(256, 256, device))


def test_whatever_keeps_the_blocks_whole_keeps_the_arrangement(device):
    (w, a), (other, b) = (block_fp8(384, 300, device=device, seed=seed) for seed in (1, 2))
    pairs = pm.interleave(w, other)
    for result, expected in [
        (w[64:270], a[64:270]),
        (w[:, 128:], a[:, 128:]),
        (torch.cat([w[:192], other]), torch.cat([a[:192], b])),
        (torch.stack([w, other]), torch.stack([a, b])),
        (pairs, pm.interleave(a, b)),
        (pairs[1::2], b),
        (pickle.loads(pickle.dumps(w)), a),
        (pm.pack(**w.unpack()), a),
    ]:
        assert in_blocks(result)
        assert values(result).equal(expected)
    for result, expected in [(w[16:], a[16:]), (w[:, 64:], a[:, 64:]), (w[::3], a[::3])]:
        assert not in_blocks(result)
        assert values(result).equal(expected)


@pytest.mark.parametrize("uneven", [None, 0, 2])
def test_experts_have_blocks_only_if_all_do(device, monkeypatch, uneven):
    monkeypatch.setattr("packmul.weight.stacking._CHUNK_ELEMENTS", 1)
    experts = [block_fp8(192, 256, device=device, seed=seed)[0] for seed in range(3)]
    if uneven is not None:
        experts[uneven] = by_row(192, 256, device)
    stack = stack_in_chunks(3, 192, 256, lambda chunk: experts[chunk.start])
    assert in_blocks(stack) == (uneven is None)
    assert values(stack).equal(torch.stack([*map(values, experts)]))


def test_blocks_are_overwritten_by_blocks_and_by_blanks(device):
    (w, a), (other, b) = (block_fp8(200, 256, device=device, seed=seed) for seed in (1, 2))
    layer, address = pm.Linear(w), w.data_ptr()
    layer.load_state_dict(pm.Linear(other).state_dict())
    assert values(layer.weight).equal(b)
    layer.weight[128:].copy_(torch.empty_like(w[128:]))
    assert values(layer.weight).equal(torch.cat([b[:128], 0 * a[128:]]))
    assert layer.weight.data_ptr() == address


def test_scales_that_differ_within_a_block_are_refused_and_change_nothing(device):
    (w, dense), rows = block_fp8(256, 256, device=device), by_row(256, 256, device)
    layer, state = pm.Linear(w), pm.Linear(rows).state_dict()
    for write in (
        lambda: layer.weight.copy_(rows),
        lambda: layer.weight[130:132].copy_(rows[:2]),
        lambda: layer.weight[:, 128:].copy_(rows[:, :128]),
        lambda: layer.load_state_dict(state),
    ):
        with pytest.raises((ValueError, RuntimeError), match="differ within a block"):
            write()
        assert values(layer.weight).equal(dense)
    layer.load_state_dict(state, assign=True)
    assert values(layer.weight).equal(values(rows))


def test_a_blank_weight_has_room_for_any_scales(device):
    rows = by_row(128, 256, device)
    for blank in (
        pm.quantize(torch.zeros(128, 256, device=device), "fp8", group_size=128, **OPTIONS),
        torch.empty_like(block_fp8(128, 256, device=device)[0]),
    ):
        assert values(blank.copy_(rows)).equal(values(rows))
