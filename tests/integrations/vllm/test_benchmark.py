"""The models of the serving benchmark load with their random weights, and run on our kernels."""

import pytest
from vllm.model_executor.model_loader import dummy_loader

from benchmarks.serving import models
from tests.integrations.vllm import engine

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts": 8,
    "num_local_experts": 8,
}
LINEAR = sorted(models.FORMATS.keys() - {"bf16", "mxfp4experts"})
EXPERTS = ["int4", "int4zeros", "int4g32", "int8a16", "fp8", "fp8rows", "mxfp4", "nvfp4"]
MODELS = [f"llama-{f}" for f in LINEAR] + [f"qwen-{f}" for f in EXPERTS] + ["oss-mxfp4experts"]


@pytest.mark.parametrize("model", MODELS)
def test_a_model_runs(model, tmp_path, monkeypatch, logged):
    family = model.partition("-")[0]
    shapes = {key: SMALL.get(key, value) for key, value in models.FAMILIES[family].items()}
    monkeypatch.setitem(models.FAMILIES, family, shapes)
    monkeypatch.setattr(dummy_loader, "initialize_single_dummy_weight", models.randomize)
    models.write_config(model, tmp_path, layers=2)
    served = engine.Served(tmp_path, load_format="dummy")
    assert any(
        ("Kernel" if family == "llama" else "Experts") + " serves" in line for line in logged
    )
    assert served.logits().isfinite().all()
