"""A layer that is in use can be given new weights."""

import pytest
import torch

import packmul as pm
from tests.weight.samples import assert_product, on_each_device, randn, sample


def layer_of(s, device, seed=0):
    return pm.Linear(s.pack(device), randn(len(s.codes), seed=seed).to(device))


@on_each_device
def test_loading_keeps_addresses_and_the_next_call_sees_it(target):
    old, new, x = sample(32, 128), sample(32, 128, seed=1), randn(2, 128).to(target.device)
    layer = layer_of(old, target.device)
    weight, addresses = layer.weight, (layer.weight._packed.data_ptr(), layer.bias.data_ptr())
    assert_product(layer(x), x, old.values, layer.bias)

    layer.load_state_dict(layer_of(new, target.device, seed=1).state_dict())
    assert layer.weight is weight
    assert (weight._packed.data_ptr(), layer.bias.data_ptr()) == addresses
    assert_product(layer(x), x, new.values, randn(32, seed=1))


def test_a_captured_graph_replays_with_the_loaded_weights(cuda):
    samples = [sample(512, 1024, seed=seed) for seed in range(3)]
    layer, x = layer_of(samples[0], cuda), randn(2, 1024).to(cuda)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)

    layer.load_state_dict(layer_of(samples[1], "cpu", seed=1).state_dict())
    graph.replay()
    assert_product(y, x, samples[1].values, randn(512, seed=1))

    x.copy_(randn(2, 1024, seed=2))
    layer.to(cuda, torch.bfloat16).weight.copy_(samples[2].pack(cuda))
    graph.replay()
    assert_product(y, x, samples[2].values, layer.bias)


def test_scales_that_need_another_kernel_warn_of_captured_graphs(simulate):
    simulate("sm_80")
    wide, x = sample(16, 256), randn(1, 256)
    wide.scales[0] = torch.tensor([1e20, 1e-30])
    layer = layer_of(sample(16, 256), "cpu")
    alias = layer.weight.detach()
    with pytest.warns(RuntimeWarning, match="CUDA graphs that use this weight must be captured"):
        layer.load_state_dict(layer_of(wide, "cpu").state_dict())
    assert_product(pm.linear(x, alias), x, wide.values)


def test_a_compiled_layer_sees_loaded_weights_and_survives_a_cast():
    new, x = sample(32, 128, seed=1), randn(3, 128)
    layer = layer_of(sample(32, 128), "cpu")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(x).equal(layer(x))
    layer.load_state_dict(layer_of(new, "cpu").state_dict())
    assert_product(compiled(x), x, new.values, layer.bias)
    layer.float()
    assert_product(compiled(x.float()), x.float(), new.values, layer.bias)
