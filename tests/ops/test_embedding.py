"""Looks rows up in a packed weight."""

import pytest
import torch
from torch.nn.functional import embedding

import packmul as pm
from ptxsim.faults import IllegalOperation
from tests.weight.variants import each_variant, variant

IDS = torch.tensor([[69, 0, 33], [33, 64, 18]])


def check(w, ids, values):
    """Codes pass through float16 on a GPU, which rounds a table's values and a line's terms."""
    y = embedding(ids.to(w.device), w)
    assert (y.dtype, y.shape) == (w.dtype, (*ids.shape, w.shape[1]))
    tolerance = torch.finfo(w.dtype).eps / 2 + 2**-9
    torch.testing.assert_close(y.cpu().double(), values[ids], rtol=tolerance, atol=1e-6)


@each_variant
@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_scheme(name, place):
    v = variant(name, 70, 300)
    check(v.pack("cuda" if place == "gpu" else "cpu"), IDS, v.values)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "nvfp4", "codebook", "act-order"])
def test_each_kind_of_decoder(simulate, name):
    simulate("sm_90")
    v = variant(name, 70, 300)
    check(v.pack(), IDS[0], v.values)


def test_integers_are_exact_in_one_launch(target):
    dense = torch.randn(70, 1100, generator=torch.Generator().manual_seed(0)).bfloat16()
    w = pm.quantize(dense.to(target.device), "int8")
    launched = len(target.gpu.launches) if target.simulated else 0
    y = embedding(IDS[0].to(target.device), w)
    assert not target.simulated or len(target.gpu.launches) == launched + 1
    assert y.equal(w.dequantize()[IDS[0]])


@pytest.mark.parametrize("activations", ["int8", "nvfp4"])
def test_the_layouts_of_rounded_activations(target, activations):
    dense = torch.randn(70, 128, generator=torch.Generator().manual_seed(0)).half()
    w = pm.quantize(dense.to(target.device), activations, activations=activations).float()
    check(w, IDS[:, 0].int(), w.dequantize(torch.float64).cpu())


def test_ids_of_any_shape(target):
    w = pm.quantize(torch.randn(70, 32).bfloat16().to(target.device), "int4")
    for ids in (IDS[0, 0], IDS[:0], IDS[:, ::2]):
        assert embedding(ids.to(w.device), w).equal(w.dequantize()[ids])


@pytest.mark.parametrize("bad", [-1, 70])
def test_an_id_out_of_range_raises(simulate, bad):
    dense, ids = torch.randn(70, 32).bfloat16(), torch.tensor([3, bad])
    with pytest.raises(IndexError, match=f"input holds {bad}; ids must be from 0 to 69"):
        embedding(ids, pm.quantize(dense, "int8"))
    simulate("sm_90")
    with pytest.raises(IllegalOperation, match="trapped"):
        embedding(ids, pm.quantize(dense, "int8"))


def test_bad_arguments():
    w = pm.quantize(torch.randn(70, 32), "int8")
    with pytest.raises(TypeError, match=r"input\.dtype is torch\.float32"):
        embedding(IDS.float(), w)
    with pytest.raises(ValueError, match="input is on meta"):
        embedding(IDS.to("meta"), w)
    with pytest.raises(ValueError, match=r"weight has shape \[2, 70, 32\]"):
        embedding(IDS, torch.stack([w, w]))


def test_it_compiles_whole():
    w = pm.quantize(torch.randn(70, 32), "int8")
    compiled = torch.compile(lambda ids: 2 * embedding(ids, w), fullgraph=True, backend="aot_eager")
    assert compiled(IDS).equal(2 * w.dequantize()[IDS])


def test_a_graph_follows_its_ids(cuda):
    w, ids = pm.quantize(torch.randn(70, 300, device=cuda).half(), "int8"), IDS[0].to(cuda)
    embedding(ids, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = embedding(ids, w)
    ids.copy_(IDS[1])
    graph.replay()
    assert y.equal(w.dequantize()[ids])
