"""MLA's `kv_b_proj`, which vLLM uses in more ways than other layers."""

import pytest
import torch
from vllm.model_executor.layers.attention import MLAAttention, mla_attention

import packmul as pm
from tests.checkpoints.folders import edit_tensors, normal
from tests.integrations.vllm import engine, folders

NAME = "model.layers.0.self_attn.kv_b_proj"


def attention(folder, scheme, **options):
    """Returns vLLM's layer, and the values of its weight in the checkpoint."""
    folders.quantized(folder, scheme, "DeepseekV2", also="kv_b_proj")
    if scheme not in ("awq", "plain-fp8-block"):  # 1 is no multiple of this, in any format
        edit_tensors(folder, {f"{NAME}.input_scale": lambda scale: torch.full_like(scale, 0.0373)})
    model = engine.Served(folder, **options).model
    (layer,) = (module for module in model.modules() if isinstance(module, MLAAttention))
    return layer, pm.load_weights(folder)[f"{NAME}.weight"].dequantize(torch.float32)


@pytest.mark.parametrize(
    ("scheme", "sm"),
    [
        *((name, 90) for name in ("awq", "plain-fp8-block", "int8-static")),
        ("plain-fp8-static", 89),
        ("modelopt-nvfp4", 100),
    ],
)
def test_decoding_gets_the_checkpoints_weight(scheme, sm, tmp_path):
    layer, weight = attention(tmp_path, scheme, sm=sm)
    found = torch.cat([layer.W_UK_T, layer.W_UV.mT], 1).flatten(0, 1)
    torch.testing.assert_close(found.float(), weight, rtol=2**-8, atol=0)


def test_prefill_may_hand_over_a_cache_in_fp8(tmp_path):
    layer, _ = attention(tmp_path, "plain-fp8-block")
    project, cache = layer.kv_b_proj, normal(3, 128, dtype=torch.float8_e4m3fn)
    x = cache.to(mla_attention._get_kv_b_proj_input_dtype(project, True) or cache.dtype)
    assert project(x)[0].equal(project(cache.bfloat16())[0])
