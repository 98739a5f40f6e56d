import pytest
import torch
from torch.nn import functional

from packmul import Linear
from tests.weight.samples import sample, values_of

REFUSED = {
    "add": lambda w: w + 1,
    "mul_": lambda w: w.mul_(2),
    "matmul": lambda w: torch.ones(1, 32, dtype=w.dtype) @ w,
    "transpose": lambda w: w.T,
    "view": lambda w: w.view(-1),
    "sum": lambda w: w.sum(),
    "equal": lambda w: torch.equal(w, w),
    "stack": lambda w: torch.stack([w, w], 1),
    "iterate": list,
    "assign": lambda w: w.__setitem__(slice(2), w[:2]),
    "initialise": torch.nn.init.normal_,
    "max_norm": lambda w: functional.embedding(torch.tensor([0]), w, max_norm=1),
    "copy to dense": lambda w: torch.empty(32, 32).copy_(w),
    "dense data": lambda w: setattr(w, "data", torch.empty(32, 32)),
    "apply_": lambda w: w.apply_(abs),
    "dlpack": torch.from_dlpack,
    "numpy": lambda w: w.numpy(),
    "tolist": lambda w: w.tolist(),
}


@pytest.mark.parametrize("operation", REFUSED.values(), ids=REFUSED)
@pytest.mark.parametrize("inference", [False, True])
def test_other_operations_raise_and_point_to_dequantize(operation, inference):
    s = sample(32, 32)
    w = s.pack()
    with torch.inference_mode(inference), pytest.raises(NotImplementedError, match="dequantize"):
        operation(w)
    assert values_of(w).equal(s.values)


def test_a_weight_has_only_floating_dtypes():
    w = sample(8, 32).pack()
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        w.to(torch.int8)
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        w.dequantize(torch.int8)


def test_it_describes_itself_as_a_matrix():
    w = sample(64, 256, group_size=64, dtype=torch.float16, zeros=True).pack()
    assert (len(w), w.ndim, w.numel(), w.is_floating_point()) == (64, 2, 64 * 256, True)
    assert w.nbytes == 64 * 128 + 64 * 4 * 3
    assert f"{w}" == (
        "Weight([64, 256], int4, groups of 64, float16 scales, zero points, "
        "dtype=torch.float16, device='cpu')"
    )


def test_tracers_can_take_it_apart_and_rebuild_it():
    s = sample(8, 64)
    w = s.pack().half()
    names, context = w.__tensor_flatten__()
    inner = {name: getattr(w, name) for name in names}
    rebuilt = type(w).__tensor_unflatten__(inner, context, w.shape, w.stride())
    assert rebuilt.dtype == torch.float16
    assert values_of(rebuilt).equal(s.values)


@pytest.mark.parametrize(
    "unfreeze",
    [
        lambda layer: layer.requires_grad_(),
        lambda layer: setattr(layer.weight, "requires_grad", True),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight)),
    ],
    ids=["module", "attribute", "parameter"],
)
def test_it_never_claims_to_train(unfreeze):
    layer = Linear(sample(8, 64).pack(), torch.nn.Parameter(torch.zeros(8)))
    with pytest.warns(UserWarning, match="cannot train"):
        unfreeze(layer)
    layer(torch.ones(1, 64)).sum().backward()
    assert [name for name, p in layer.named_parameters() if p.requires_grad] == ["bias"]
    assert layer.bias.grad.eq(1).all()
