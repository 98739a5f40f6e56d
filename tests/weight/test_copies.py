import copy

import pytest
import torch

import packmul as pm
from tests.weight.samples import assert_product, each_kind, on_each_device, randn, sample, values_of


@on_each_device
@pytest.mark.parametrize("inference", [False, True])
def test_a_new_dtype_changes_no_value(target, inference):
    s = sample(20, 256, dtype=torch.float32)
    w = s.pack(target.device)
    with torch.inference_mode(inference):
        assert w.to(target.device) is w.to(torch.float32) is w.contiguous() is w
        for cast, dtype in [(w.half(), torch.float16), (w.to(torch.bfloat16), torch.bfloat16)]:
            assert (type(cast), cast.dtype) == (pm.Weight, dtype)
            assert values_of(cast).equal(s.values)


@each_kind
def test_a_weight_moves_to_a_gpu_and_back(cuda, kind):
    s = sample(150, 8200, **kind)
    moved = s.pack().to("cuda")
    assert moved.device == cuda
    assert moved._packed.equal(s.pack(cuda)._packed)
    assert moved.cpu()._packed.equal(s.pack()._packed)
    assert moved.cuda() is moved


@on_each_device
@pytest.mark.parametrize("duplicate", [torch.clone, copy.deepcopy])
def test_copy_writes_through_aliases_but_not_through_copies(target, duplicate):
    old, new = sample(20, 256), sample(20, 256, seed=1)
    w = old.pack(target.device)
    twin, aliases = duplicate(w), [w.detach(), w.data, torch.nn.Parameter(w, False)]
    assert w.copy_(new.pack(target.device)) is w
    assert values_of(twin).equal(old.values)
    assert all(values_of(alias).equal(new.values) for alias in [w, *aliases])


@each_kind
def test_copy_converts_between_layouts_in_place(simulate, kind):
    old, new, x = sample(70, 200, **kind), sample(70, 200, **kind, seed=1), randn(1, 200)
    source, back = new.pack(), old.pack()
    simulate("sm_90")
    w = old.pack()
    address = w._packed.data_ptr()
    assert w.copy_(source)._packed.data_ptr() == address
    assert w._packed.equal(new.pack()._packed)
    assert_product(pm.linear(x, back.copy_(w)), x, new.values)


def test_every_write_to_a_gpu_weight_ends_with_a_fence(simulate):
    s = sample(16, 128)
    on_cpu, gpu = s.pack(), simulate("sm_90").gpu
    w = s.pack()
    for write in [
        s.pack,
        w.clone,
        w.half,
        lambda: w[:8],
        lambda: torch.cat([w, w]),
        lambda: torch.empty_like(w),
        lambda: w.copy_(w),
        lambda: w.copy_(on_cpu),
    ]:
        before = gpu.fences
        write()
        assert gpu.fences == before + 1


def test_assigning_data_replaces_the_contents():
    w, new = sample(8, 128).pack(), sample(20, 64, "int8")
    w.data = new.pack()
    assert w.shape == (20, 64)
    assert values_of(w).equal(new.values)


def test_a_deep_copy_of_a_parameter_is_a_frozen_parameter():
    twin = copy.deepcopy(torch.nn.Parameter(sample(8, 128).pack(), False))
    assert isinstance(twin, torch.nn.Parameter)
    assert not twin.requires_grad


def test_shared_memory_holds_the_packed_bytes():
    w = sample(8, 128).pack()
    assert not w.is_shared()
    assert w.share_memory_().is_shared()


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (sample(8, 256).pack(), ValueError, r"the source is \[8, 256\].*overwrites: \[8, 128\]"),
        (sample(8, 128, group_size=64).pack(), ValueError, "groups of 64.*groups of 128"),
        (sample(8, 128).pack().to("meta"), NotImplementedError, "no data to copy"),
        (torch.zeros(8, 128), NotImplementedError, "copy_ to or from a dense tensor"),
    ],
)
def test_copy_refuses_another_kind_and_changes_nothing(source, error, message):
    s = sample(8, 128, seed=1)
    w = s.pack()
    with pytest.raises(error, match=message):
        w.copy_(source)
    assert values_of(w).equal(s.values)
