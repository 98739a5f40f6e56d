"""Models with experts, through vLLM's loader, router and shared experts."""

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_inspection import collect_layer_backends
from vllm.utils.torch_utils import set_default_torch_dtype

import packmul as pm
from packmul.integrations.vllm import experts
from tests import simulated
from tests.checkpoints.folders import integers, normal
from tests.integrations.vllm import engine, folders
from tests.integrations.vllm.schemes import SCHEMES


def reference(folder, name=""):
    """vLLM rounds x to 4 bits only on Blackwell."""
    return pm.load(folder, device="cpu", activations=None if "fp4" in name else "auto")


def is_ours(model):
    return [isinstance(layer.quant_method, experts.Method) for layer in engine.experts_of(model)]


@pytest.mark.parametrize("name", folders.EXPERT_SCHEMES)
def test_each_format_gives_our_logits(name, tmp_path):
    folder = folders.quantized(tmp_path, name, "Qwen2Moe")
    served = engine.Served(folder)
    assert is_ours(served.model) == [True]
    logged = [row.backend for row in collect_layer_backends(served.model) if row.kind == "moe"]
    assert logged == ["PackmulExperts"]
    served.assert_matches(reference(folder, name))


def test_gpt_oss(tmp_path):
    served = engine.Served(folders.gpt_oss(tmp_path))
    assert is_ours(served.model) == [True]
    served.assert_experts_match(reference(tmp_path))


def test_gpt_oss_may_leave_a_rank_only_padding(tmp_path):
    """Each of four ranks takes two whole blocks of the six."""
    folder = folders.gpt_oss(tmp_path, num_key_value_heads=4)
    first, *others = (engine.Served(folder, rank, 4) for rank in range(4))
    first.assert_experts_match(reference(folder), others)


@pytest.mark.parametrize("name", ["gptq-4", "awq", "w4-zeros", "fp8", "modelopt-nvfp4"])
def test_experts_without_a_gate(name, tmp_path):
    """As Nemotron-H makes them."""
    shapes = {"up_proj": (128, 256), "down_proj": (256, 128)}
    layers = {f"mlp.experts.{e}.{part}": shape for e in range(2) for part, shape in shapes.items()}
    tensors, config = SCHEMES[name].write(tmp_path, layers), engine.configure(tmp_path)
    x = normal(5, 256, dtype=torch.bfloat16) / 8
    with set_current_vllm_config(config), set_default_torch_dtype(x.dtype), engine.choosing_for(90):
        layer = FusedMoEFactory(
            num_experts=2,
            top_k=1,
            hidden_size=256,
            intermediate_size=128,
            quant_config=config.quant_config,
            prefix="mlp.experts",
            activation="relu2_no_mul",
            ckpt_names=(*shapes, None),
        ).routed_experts
        own = {k.removeprefix("mlp.experts."): t for k, t in tensors.items() if "g_idx" not in k}
        assert set(layer.load_weights(own.items()))
        layer.quant_method.process_weights_after_loading(layer)
    weights = pm.load_weights(tmp_path, activations=None if "fp4" in name else "auto")
    up, down = (weights[f"mlp.experts.1.{part}.weight"] for part in shapes)
    inner = pm.linear(x, up, out_dtype=torch.float32).relu().square().to(x.dtype)
    found = layer.forward_modular(x, torch.ones(5, 1), torch.ones(5, 1, dtype=torch.int32))
    assert engine.error(found, pm.linear(inner, down)) < 0.04


def write(name, folder, seed=0):
    if name == "gpt-oss":
        return folders.gpt_oss(folder)
    return folders.quantized(folder, name, "Qwen2Moe", seed)


@pytest.mark.parametrize("whole_experts", [False, True])
@pytest.mark.parametrize("name", ["awq", "w4-zeros", "fp8-block", "modelopt-nvfp4", "gpt-oss"])
def test_two_ranks_add_up(name, whole_experts, tmp_path):
    folder = write(name, tmp_path)
    options = {"ranks": 2, "enable_expert_parallel": whole_experts}
    first, second = (engine.Served(folder, rank, **options) for rank in range(2))
    (layer,) = engine.experts_of(second.model)
    assert (layer.expert_map is not None) == whole_experts
    first.assert_experts_match(reference(folder, name), [second])


def test_a_block_of_fp8_may_be_split_between_ranks(tmp_path):
    folder = folders.quantized(tmp_path, "plain-fp8-block", "Qwen3Moe", moe_intermediate_size=384)
    first, second = (engine.Served(folder, rank, 2) for rank in range(2))
    # Each rank rounds its own half of down's input, in other groups than the whole has.
    first.assert_experts_match(reference(folder), [second], share=0.25)


@pytest.mark.parametrize("mode", ["auto", "layerwise"])
@pytest.mark.parametrize("name", ["gptq-4", "w4-zeros", "fp8-block", "nvfp4"])
def test_updates_keep_the_addresses_and_one_copy(name, mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    served = engine.Served(write(name, tmp_path))
    addresses, memory = served.addresses(), served.memory()
    assert memory < 1.03 * sum(p.nbytes for p in served.model.parameters())
    for parameter in served.model.parameters():  # as sleep at level 2 does
        parameter.untyped_storage().fill_(255)
    write(name, tmp_path, seed=1)
    served.update()
    assert (served.addresses(), served.memory()) == (addresses, memory)
    served.assert_matches(reference(tmp_path, name))


def test_the_routers_weight_may_go_on_the_input(tmp_path):
    served = engine.Served(write("w4", tmp_path))
    x, weights = normal(5, 256, dtype=torch.bfloat16), 2.0 ** -integers(3, 5, 1).float()
    ids = integers(8, 5, 1, dtype=torch.int32)
    expected = served.routed((x * weights).bfloat16(), ids, torch.ones(5, 1))
    engine.experts_of(served.model)[0].apply_router_weight_on_input = True
    assert engine.error(served.routed(x, ids, weights), expected) < 0.04


@pytest.mark.parametrize(
    ("name", "options", "variables", "reason"),
    [
        ("w4", {"enable_lora": True}, {}, "our experts lack LoRA"),
        ("w4", {"moe_backend": "marlin"}, {}, "--moe-backend is marlin"),
        ("w4", {}, {"VLLM_DISABLED_KERNELS": "PackmulExperts"}, "VLLM_DISABLED_KERNELS"),
        ("fp8", {}, {"PACKMUL_VLLM": "1"}, "slower on long prompts"),
        ("nvfp4-a16", {"sm": 100}, {}, "on Blackwell"),
    ],
)
def test_it_says_why_it_declines(name, options, variables, reason, tmp_path, monkeypatch, logged):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert is_ours(engine.build(write(name, tmp_path), **options)) == [False]
    assert any(line.startswith("PackmulExperts leaves") and reason in line for line in logged)


def test_no_request_compiles_a_kernel(tmp_path, simulate, monkeypatch):
    """On a simulated H100, for the experts and for the shared expert's fused gate."""
    folder = write("w4", tmp_path)
    expected = reference(folder)(engine.TOKENS[None, :3]).logits[0]
    target, is_real = simulate("sm_90"), simulated._is_real
    target.allow_unfenced_weights()  # the simulator knows packed storage only in a Weight
    monkeypatch.setattr(simulated, "_is_real", lambda t: is_real(t) or hasattr(t, "weight_loader"))
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path / "kernels"))
    served = engine.Served(folder)
    monkeypatch.setattr("packmul.runtime.compiler._compile", pytest.fail)
    found = engine.logits(served.model, served.config, engine.TOKENS[:3])
    assert len(target.gpu.launches) >= 4
    assert engine.error(found, expected) < 0.06
