"""An MLP's activation, inside its `gate_up_proj`."""

import gc
import weakref

import pytest
import torch
import vllm.compilation.backends  # noqa: F401 (while vLLM plays a GPU, it would need its kernels)
from torch.nn import Module
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.utils.torch_utils import set_default_torch_dtype

import packmul as pm
from packmul.integrations.vllm import gating
from tests import simulated
from tests.checkpoints.folders import normal
from tests.integrations.vllm import engine, folders
from tests.integrations.vllm.schemes import FP8, SCHEMES, Scheme


def gate_of(model):
    (layer,) = (m for name, m in model.named_modules() if name.endswith("gate_up_proj"))
    return getattr(engine.kernel_of(layer).projection.gate, "__name__", None)


@pytest.mark.parametrize(
    ("family", "name", "gate"),
    [
        ("Llama", "w4-zeros", "swiglu"),  # which vLLM builds from transformers' code
        ("Qwen3", "plain-fp8-block", "swiglu"),
        ("Qwen3", "modelopt-nvfp4-a16", "swiglu"),
        ("Gemma", "awq", "tanh_geglu"),
    ],
)
def test_it_is_fused(family, name, gate, tmp_path):
    served = engine.Served(folders.quantized(tmp_path, name, family))
    assert gate_of(served.model) == gate
    served.assert_matches(pm.load(tmp_path, device="cpu"))


@pytest.mark.parametrize(
    ("settings", "options"), [({}, {"enable_lora": True}), ({"mlp_bias": True}, {})]
)
def test_lora_and_biases_keep_it_apart(settings, options, tmp_path):
    served = engine.Served(folders.quantized(tmp_path, "w4", **settings), **options)
    assert gate_of(served.model) is None
    served.assert_matches(pm.load(tmp_path, device="cpu"))


def rotated(name):
    """The results of gate and up go through a matrix of their own."""
    rule = {"targets": ["re:.*(gate|up)_proj"], "location": "output"}
    group = {"type": "random-matrix", "apply": [rule], "head_dim": 16}
    scheme = SCHEMES[name]
    return scheme._replace(
        settings=scheme.settings | {"transform_config": {"config_groups": {"r": group}}}
    )


def rounded(name):
    """Inputs and results are rounded to int8, with static scales."""
    scheme, static = SCHEMES[name], {"type": "int", "num_bits": 8, "strategy": "tensor"}
    group = scheme.settings["config_groups"]["all"]
    group = group | {"input_activations": static, "output_activations": static}
    steps = {"input_scale": torch.tensor([2.0**-5]), "output_scale": torch.tensor([2.0**-2])}
    return scheme._replace(
        settings=scheme.settings | {"config_groups": {"all": group}},
        tensors=lambda *arguments: scheme.tensors(*arguments) | steps,
    )


def in_blocks():
    """ModelOpt pads these layers to whole blocks, and trims their results."""

    def tensors(n, k, seed):
        grid = -(-n // 128), 1, k // 128, 1
        return {"weight": normal(n, k, dtype=FP8), "weight_scale": torch.full(grid, 2.0**-4)}

    return Scheme("Fp8Block", {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, tensors)


@pytest.mark.parametrize(
    ("scheme", "n"), [(rotated("w4"), 128), (rounded("w4"), 128), (in_blocks(), 96)]
)
def test_a_method_that_alters_the_result_keeps_it_apart(scheme, n, tmp_path):
    tensors = scheme.write(tmp_path, {"mlp": (2 * n, 256)})
    config = engine.configure(tmp_path)
    config.quant_config.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}

    def loaded(owner, name):
        options = {"bias": False, "quant_config": config.quant_config, "prefix": "mlp.gate_up_proj"}
        setattr(owner, name, layer := MergedColumnParallelLinear(256, [n, n], **options))
        for key, tensor in tensors.items():
            getattr(layer, key.removeprefix("mlp.")).data.copy_(tensor)
        if rotation := getattr(layer, "r_output", None):
            rotation.cpu_linear = torch.nn.functional.linear  # which vLLM sets only for its layers
            for matrix in rotation.weight.partitions.values():
                matrix.data.copy_(normal(16, 16))
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    mlp, x = type("Mlp", (Module,), {"forward": usual})(), normal(3, 256, dtype=torch.bfloat16)
    with set_current_vllm_config(config), set_default_torch_dtype(x.dtype), engine.choosing_for(90):
        mlp.act_fn, gate = SiluAndMul(), SiluAndMul()
        loaded(mlp, "gate_up_proj")
        alone = loaded(Module(), "other")
    with torch.inference_mode():
        assert engine.error(mlp(x), gate(alone(x)[0])) < 0.01


def usual(mlp, x):
    y, _ = mlp.gate_up_proj(x)
    return mlp.act_fn(y)


def scaled_between(mlp, x):
    return mlp.act_fn(mlp.gate_up_proj(x)[0] * 2)


def scaled_in_place(mlp, x):
    y = mlp.gate_up_proj(x)  # as with return_bias=False
    y.mul_(2)
    return mlp.act_fn(y)


def used_twice(mlp, x):
    y, _ = mlp.gate_up_proj(x)
    return mlp.act_fn(y) + y[..., :8]


def activation_shared(mlp, x):
    return usual(mlp, x) + mlp.act_fn(x)


def takes_more(mlp, x, gated=True):
    return usual(mlp, x) if gated else mlp.gate_up_proj(x)[0]


def branches_on_x(mlp, x):
    return usual(mlp, x) if len(x) > 4 else mlp.gate_up_proj(x)[0]


@pytest.mark.parametrize(
    ("forward", "activation", "gate"),
    [
        (usual, SiluAndMul, pm.swiglu),
        (usual, lambda: SiluAndMulWithClamp(7.0), None),
        *((f, SiluAndMul, None) for f in (scaled_between, used_twice, activation_shared)),
        *((f, SiluAndMul, None) for f in (scaled_in_place, takes_more, branches_on_x)),
    ],
)
def test_only_a_result_that_goes_straight_to_a_known_gate(forward, activation, gate, tmp_path):
    gating.watch()
    mlp = type("Mlp", (Module,), {"forward": forward})()
    with set_current_vllm_config(engine.configure(folders.dense(tmp_path))):
        mlp.gate_up_proj = MergedColumnParallelLinear(16, [8, 8], bias=False)
        mlp.act_fn = activation()
    assert gating.take_activation(mlp.gate_up_proj) is gate
    assert isinstance(mlp.act_fn, torch.nn.Identity) == (gate is not None)


def through_down(mlp, x):
    return mlp.down_proj(usual(mlp, x))[0]


def scaled_before_down(mlp, x):
    return mlp.down_proj(2 * usual(mlp, x))[0]


def kept_beside_down(mlp, x):
    return mlp.down_proj(h := usual(mlp, x))[0], h


def down_shared(mlp, x):
    return through_down(mlp, x) + mlp.down_proj(x)[0]


@pytest.mark.parametrize(
    "forward", [through_down, scaled_before_down, kept_beside_down, down_shared]
)
def test_only_a_gate_that_goes_straight_to_down_proj_may_join_it(forward, tmp_path):
    gating.watch()
    mlp = type("Mlp", (Module,), {"forward": forward})()
    with set_current_vllm_config(engine.configure(folders.dense(tmp_path))):
        mlp.gate_up_proj = MergedColumnParallelLinear(8, [8, 8], bias=False)
        mlp.act_fn, mlp.down_proj = SiluAndMul(), RowParallelLinear(8, 8)
    assert gating.take_activation(mlp.gate_up_proj) is pm.swiglu
    assert (gating.down_projection(mlp.gate_up_proj) is mlp.down_proj) == (forward is through_down)


def mlp_of(model):
    (mlp,) = (module for path, module in model.named_modules() if path.endswith(".mlp"))
    return mlp


def simulate_hopper(simulate, monkeypatch):
    target, is_real = simulate("sm_90"), simulated._is_real
    target.allow_unfenced_weights()  # the simulator knows packed storage only in a Weight
    monkeypatch.setattr(simulated, "_is_real", lambda t: is_real(t) or hasattr(t, "weight_loader"))


@pytest.mark.parametrize(
    ("family", "name", "kernel"),
    [
        ("Llama", "plain-fp8-block", "Fp8Block"),
        ("Qwen3", "plain-fp8-static", "Fp8"),
        ("Llama", "w4", "Int"),
        ("Gemma", "awq", "Int"),
    ],
)
def test_an_mlp_is_one_call(tmp_path, simulate, monkeypatch, logged, family, name, kernel):
    """vLLM builds Llama from transformers' code, and then packs its `down_proj` first."""
    folder, tokens = folders.quantized(tmp_path, name, family), engine.TOKENS[:3]
    with torch.inference_mode():
        expected = pm.load(folder, device="cpu")(tokens[None]).logits[0]
    simulate_hopper(simulate, monkeypatch)
    served = engine.Served(folder)
    assert f"Packmul{kernel}Kernel runs gate_up_proj and down_proj as one call" in logged
    found = engine.logits(served.model, served.config, tokens)
    assert engine.error(found, expected) < (0.2 if "fp8" in name else 0.06)
    mlp = mlp_of(served.model)
    layers = [weakref.ref(layer) for layer in (mlp.gate_up_proj, mlp.down_proj)]
    del served, mlp
    gc.collect()
    assert [layer() for layer in layers] == [None, None]


def test_vllms_compiler_takes_the_one_call(tmp_path, simulate, monkeypatch):
    folder, tokens = folders.quantized(tmp_path / "model", "fp8-block"), engine.TOKENS[:3]
    simulate_hopper(simulate, monkeypatch)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    options = {"mode": 3, "backend": "eager", "cudagraph_mode": 0, "compile_sizes": []}
    options["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}  # GPU kernels
    both = engine.Served(folder), engine.Served(folder, compilation=options)
    eager, compiled = (engine.logits(each.model, each.config, tokens) for each in both)
    assert compiled.equal(eager)
    (graph,) = tmp_path.rglob("computation_graph.py")
    assert graph.read_text().count("packmul.mlp") == 1


@pytest.mark.parametrize("online", [False, True])
def test_the_one_call_is_sharded_and_updated(tmp_path, simulate, monkeypatch, online):
    def write(seed):
        if online:
            return folders.dense(tmp_path / "m", "Qwen3", seed=seed)
        return folders.quantized(tmp_path / "m", "w4", "Qwen3", seed)

    x, options = normal(3, 256, dtype=torch.bfloat16), {"quantization": "packmul"} if online else {}
    newer = pm.load(write(1), device="cpu", format="int4" if online else None)
    with torch.inference_mode():
        expected = mlp_of(newer)(x)
    folder = write(0)
    simulate_hopper(simulate, monkeypatch)
    ranks = [engine.Served(folder, rank, 2, **options) for rank in range(2)]
    write(1)
    for served in ranks:
        served.update()
        mlp_of(served.model).down_proj.reduce_results = False
    with torch.inference_mode():
        assert all(mlp_of(served.model).gate_up_proj(x)[0] is x for served in ranks)
        found = sum(mlp_of(served.model)(x).float() for served in ranks)
    assert engine.error(found, expected) < 0.04
