import copy
import pickle

import pytest
import torch

import packmul as pm
from tests.weight.samples import assert_product, on_each_device, randn, sample, values_of


@on_each_device
def test_it_is_a_torch_linear_that_multiplies_by_its_weight(target):
    s, x, bias = sample(32, 128), randn(1, 2, 128).to(target.device), randn(32).to(target.device)
    layer = pm.Linear(s.pack(target.device), bias)
    assert isinstance(layer, torch.nn.Linear)
    assert (layer.in_features, layer.out_features) == (128, 32)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    assert_product(layer(x), x, s.values, bias)
    assert layer(x).equal(torch.nn.functional.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("bias", [False, True])
def test_from_dense_makes_an_independent_quantized_copy(bias):
    dense = torch.nn.Linear(100, 8, bias).eval()
    options = {"group_size": 32, "symmetric": False}
    layer = pm.Linear.from_dense(dense, "int8", **options, batch_invariant=True)
    assert values_of(layer.weight).equal(values_of(pm.quantize(dense.weight, "int8", **options)))
    assert not layer.training
    assert repr(layer) == (
        f"Linear(in_features=100, out_features=8, bias={bias}, "
        "int8, groups of 32, float32 scales, zero points, batch_invariant=True)"
    )
    if bias:
        assert layer.bias.equal(dense.bias)
        assert layer.bias.data_ptr() != dense.bias.data_ptr()


def test_training_moves_the_bias_and_reaches_the_input():
    s, x = sample(8, 64), randn(3, 64, dtype=torch.float32).requires_grad_()
    layer = pm.Linear(s.pack(), torch.zeros(8, requires_grad=True))
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    layer(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close(x.grad, s.values.sum(0).float().expand(3, -1))
    assert layer.bias.tolist() == [-3] * 8
    assert values_of(layer.weight).equal(s.values)


@on_each_device
@pytest.mark.parametrize("inference", [False, True])
def test_casts_change_the_label_and_the_bias_but_no_weight(target, inference):
    s = sample(8, 256, dtype=torch.float32, zeros=True)
    s.scales[0] *= 1e-12
    layer = pm.Linear(s.pack(target.device), torch.ones(8, device=target.device))
    for dtype in (torch.float16, torch.float64, torch.bfloat16, torch.float32):
        with torch.inference_mode(inference):
            torch.nn.Sequential(layer).to(dtype)
        assert (layer.weight.dtype, layer.bias.dtype) == (dtype, dtype)
        assert isinstance(layer.weight, torch.nn.Parameter)
        assert values_of(layer.weight).equal(s.values)


def test_a_layer_moves_to_a_gpu_and_back(cuda):
    s, x = sample(32, 128), randn(2, 128)
    layer = pm.Linear(s.pack(), randn(32))
    weight = layer.weight
    assert_product(layer.to(cuda)(x.to(cuda)), x, s.values, layer.bias)
    assert_product(layer.cpu()(x), x, s.values, layer.bias)
    assert layer.weight is weight


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_separate_and_keeps_shared_weights_shared(duplicate):
    x, first = randn(2, 32), pm.Linear(sample(32, 32).pack(), randn(32))
    model = torch.nn.Sequential(first, pm.Linear(first.weight))
    twin, expected = duplicate(model), model(x)
    first.weight.copy_(sample(32, 32, seed=1).pack())
    assert twin(x).equal(expected)
    assert twin.half()[0].weight is twin[1].weight


W = sample(8, 32).pack()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pm.Linear(32, 8), TypeError, "weight is a int; it must be a Weight"),
        (lambda: pm.Linear(torch.zeros(8, 32)), TypeError, "weight is a Tensor"),
        (lambda: pm.Linear(W, True), TypeError, "bias is a bool"),
        (lambda: pm.Linear(W, torch.zeros(32)), ValueError, r"bias has shape \[32\]; .* \[8\]"),
        (lambda: pm.Linear(W, torch.arange(8)), TypeError, "bias.dtype is torch.int64"),
        (lambda: pm.Linear(W, torch.zeros(8, device="meta")), ValueError, "bias is on meta"),
        (lambda: pm.Linear(W, batch_invariant=1), TypeError, "batch_invariant is 1"),
        (lambda: pm.Linear.from_dense(torch.nn.ReLU(), "int4"), TypeError, "layer is a ReLU"),
        (lambda: pm.Linear.from_dense(pm.Linear(W), "int4"), TypeError, "is a Weight"),
        (lambda: pm.Linear(W).reset_parameters(), NotImplementedError, "cannot be initialised"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
