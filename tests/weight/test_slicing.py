import gc
import weakref

import pytest
import torch
from numpy import s_

import packmul as pm
from tests.weight.samples import assert_product, each_kind, on_each_device, randn, sample, values_of


@on_each_device
@each_kind
def test_slices_keep_every_value(target, kind):
    s = sample(150, 400, **kind)
    w = s.pack(target.device)
    rows = [s_[:], s_[:64], s_[3:131], s_[-1:], s_[1::2], s_[5:999:70], s_[7:9, ...]]
    columns = [s_[:, 128:], s_[:, :77], s_[..., 192:], s_[9:, 32:301], s_[:, 130:140]]
    for index in rows + columns:
        part = w[index]
        assert (type(part), part.dtype, part.device) == (pm.Weight, w.dtype, w.device)
        assert values_of(part).equal(s.values[index]), index


@on_each_device
def test_slices_and_cat_cross_the_blocks_of_a_large_weight(target):
    s = sample(200, 8192)
    w = s.pack(target.device)
    assert values_of(w[61:197:3]).equal(s.values[61:197:3])
    assert values_of(torch.cat([w[:70], w[70:71], w[71:]])).equal(s.values)
    assert values_of(torch.cat([w[:, :4160], w[:, 4160:]], 1)).equal(s.values)


@on_each_device
@pytest.mark.parametrize("shards", [2, 4])
def test_shards_that_cut_a_group_add_up_to_the_whole(target, shards):
    s, x = sample(16, 384, zeros=True), randn(2, 384).to(target.device)
    w, width = s.pack(target.device), 384 // shards
    columns = [slice(start, start + width) for start in range(0, 384, width)]
    y = sum(pm.linear(x[:, part], w[:, part], out_dtype=torch.float32) for part in columns)
    assert_product(y, x, s.values)


@on_each_device
@each_kind
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_cat_keeps_every_value(target, kind, dim):
    shapes = [(size, 100) if dim == 0 else (20, size) for size in (96, 128, 7)]
    samples = [sample(*shape, **kind, seed=seed) for seed, shape in enumerate(shapes)]
    joined = torch.cat([s.pack(target.device) for s in samples], dim)
    assert values_of(joined).equal(torch.cat([s.values for s in samples], dim))


def test_cat_of_different_group_sizes_takes_the_smallest():
    samples = [sample(5, 200, group_size=size, zeros=True) for size in (None, 128, 64)]
    joined = torch.concatenate([s.pack() for s in samples], axis=0)
    assert "groups of 64" in repr(joined)
    assert values_of(joined).equal(torch.cat([s.values for s in samples]))


def test_a_slice_does_not_keep_the_whole_alive():
    w = sample(256, 128).pack()
    part, whole = w[:64], weakref.ref(w._packed)
    assert part.nbytes == w.nbytes // 4
    del w
    gc.collect()
    assert whole() is None


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (s_[:, 100:], ValueError, "starts at column 100, which cuts a group; .* multiple of 16"),
        (s_[:, ::2], ValueError, "columns a step of 1"),
        (s_[::-1], ValueError, "rows need a positive step"),
        (s_[8:], ValueError, r"the slice has shape \[0, 256\]"),
        (0, NotImplementedError, "the index 0, only slices"),
        ([0, 1], NotImplementedError, "only slices"),
        (None, NotImplementedError, "only slices"),
        (torch.tensor([0, 1]), NotImplementedError, "only slices"),
        (s_[:, :, :], NotImplementedError, "only slices"),
    ],
)
def test_other_indices_are_refused(index, error, message):
    with pytest.raises(error, match=message):
        sample(8, 256).pack()[index]


@pytest.mark.parametrize(
    ("other", "dim", "error", "message"),
    [
        (sample(8, 100, "int8").pack(), 0, ValueError, r"tensors\[1\] is .*int8.* but .*int4"),
        (sample(8, 100, zeros=True).pack(), 0, ValueError, "zero points.* but .*symmetric"),
        (sample(8, 100, dtype=torch.float16).pack(), 0, ValueError, "float16 scales"),
        (sample(8, 128).pack(), 0, ValueError, r"\[8, 128\].* but .*\[8, 100\]"),
        (sample(8, 100).pack(), 1, ValueError, r"\[100, 100\] columns, which cuts a group"),
        (sample(8, 100).pack(), 2, IndexError, "dim is 2"),
        (torch.zeros(8, 100), 0, NotImplementedError, "cat with a dense tensor"),
    ],
)
def test_cat_refuses_what_does_not_fit(other, dim, error, message):
    with pytest.raises(error, match=message):
        torch.cat([sample(8, 100).pack(), other], dim)
