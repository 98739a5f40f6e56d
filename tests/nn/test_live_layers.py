"""A layer that is in use can be given new weights."""

import weakref

import pytest
import torch

import packmul as pm
from packmul.nn.joint import join
from packmul.weight import overwriting
from packmul.weight.hooks import install_hooks
from tests.weight.samples import assert_product, on_each_device, randn, sample, values_of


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


def wide_sample(n=16):
    wide = sample(n, 256, seed=1)
    wide.scales[0] = torch.tensor([1e20, 1e-30])
    return wide


@pytest.fixture
def capture(monkeypatch):
    """Makes stand-ins for captured graphs, since a build of torch for the CPU cannot make any."""
    install_hooks()  # so that undoing the patch leaves the real hook
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda _: None)
    monkeypatch.setattr(overwriting, "_graphs", weakref.WeakSet())
    overwriting._watch_graphs()

    def stand_in():
        torch.cuda.CUDAGraph.capture_begin(graph := torch.nn.Module())
        return graph

    return stand_in


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, new: layer.load_state_dict(pm.Linear(new, layer.bias).state_dict()),
        lambda layer, new: layer.weight.copy_(new),
        lambda layer, new: [layer.weight[i : i + 8].copy_(new[i : i + 8]) for i in (0, 8)],
        lambda layer, new: [
            layer.weight[:, i : i + 128].copy_(new[:, i : i + 128]) for i in (0, 128)
        ],
    ],
    ids=["load", "copy", "rows", "columns"],
)
def test_scales_that_need_another_kernel_wait_for_graphs_to_go(simulate, capture, write):
    simulate("sm_80")
    old, wide, x = sample(16, 256), wide_sample(), randn(1, 256)
    layer, graph = layer_of(old, "cpu"), capture()
    alias = layer.weight.detach()
    write(layer, old.pack())
    with pytest.raises((RuntimeError, ValueError), match="delete the process's CUDA graphs"):
        write(layer, wide.pack())
    assert values_of(alias).equal(old.values)

    del graph
    write(layer, wide.pack())
    assert_product(pm.linear(x, alias), x, wide.values)
    _graph = capture()  # it runs the kernel for wide scales, which serves any
    write(layer, wide.pack())


def test_a_real_graph_stays_right_when_scales_need_another_kernel(cuda):
    old, wide, x = sample(16, 256), wide_sample(), randn(1, 256).to(cuda)
    layer, graph = layer_of(old, cuda), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        y = layer(x)
    with pytest.raises(RuntimeError, match="delete the process's CUDA graphs"):
        layer.load_state_dict(layer_of(wide, cuda, seed=1).state_dict())
    graph.replay()
    assert_product(y, x, old.values, randn(16))


def fused(weights):
    layers = torch.nn.ModuleList(map(pm.Linear, weights))
    join(list(layers))
    return layers


def state_of(weights):
    return torch.nn.ModuleList(map(pm.Linear, weights)).state_dict()


def test_a_fused_layer_minds_the_kernel_of_its_joint(simulate, capture):
    simulate("sm_80")
    usual, wide, _graph = sample(16, 256).pack(), wide_sample().pack(), capture()
    with pytest.raises(RuntimeError, match=r"cannot load 1\.weight: the new scales span"):
        fused([usual, usual]).load_state_dict(state_of([usual, wide]))
    (layers := fused([wide, usual])).load_state_dict(state_of([usual, wide]))
    assert values_of(layers[1].weight).equal(values_of(wide))


def test_fused_layers_stay_where_a_graph_has_them(simulate, capture):
    def static(*scales):
        options = {"activations": "int8", "group_size": None}
        return [
            pm.quantize(s * randn(16, 128), "int8", activation_scale=s, **options) for s in scales
        ]

    def assert_holds(weights):
        assert layers[0].joint.weight.data_ptr() == layers[1].joint.weight.data_ptr() == address
        torch.testing.assert_close(layers.state_dict(), state_of(weights))

    simulate("sm_80")
    layers, graph = fused(static(1, 1)), capture()
    address = layers[0].joint.weight.data_ptr()
    layers.load_state_dict(state_of(static(2, 2)))
    assert_holds(static(2, 2))
    for state in (state_of(static(3, 4)), state_of(static(3))):
        with pytest.raises(RuntimeError, match=r"cannot load 0\.weight: .* so it has to move"):
            layers.load_state_dict(state, strict=False)
        assert_holds(static(2, 2))

    del graph
    layers.load_state_dict(state_of(static(3, 4)))
    torch.testing.assert_close(layers.state_dict(), state_of(static(3, 4)))


def test_freezing_one_fused_layer_minds_graphs(simulate, capture):
    simulate("sm_80")
    join(layers := [layer_of(sample(16, 128), "cpu") for _ in range(2)])
    _graph = capture()
    with pytest.raises(RuntimeError, match="a fused layer has to move"):
        layers[0].requires_grad_(True)


def test_a_compiled_layer_sees_loaded_weights_and_survives_a_cast():
    new, x = sample(32, 128, seed=1), randn(3, 128)
    layer = layer_of(sample(32, 128), "cpu")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(x).equal(layer(x))
    layer.load_state_dict(layer_of(new, "cpu").state_dict())
    assert_product(compiled(x), x, new.values, layer.bias)
    layer.float()
    assert_product(compiled(x.float()), x.float(), new.values, layer.bias)
