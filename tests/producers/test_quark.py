"""Has the real Quark quantize a tiny Llama, and compares packmul with the model that it leaves."""

import pytest
import torch
import transformers

import packmul as pm

quark = pytest.importorskip("quark.torch")

SCHEMES = """
    fp8 ptpc_fp8 int8 int4_wo_32 uint4_wo_32 int4_wo_per_channel uint4_wo_per_channel int4_fp8
    mxfp4 mxfp4_weight_only mxfp4_fp8 nvfp4 fp4_block16_scale_e4m3
""".split()  # noqa: SIM905


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_export_runs_as_in_quark(tmp_path, scheme):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    ids = torch.randint(4, 128, (1, 16))
    settings = quark.LLMTemplate.get("llama").get_config(scheme=scheme)
    if scheme == "int4_fp8":  # where Quark has a scale for the batch, we have one for each token
        settings.global_quant_config.input_tensors = None
    producer = quark.ModelQuantizer(settings)
    dense = transformers.LlamaForCausalLM(config).eval()
    theirs = producer.freeze(producer.quantize_model(dense, torch.utils.data.DataLoader(ids)))
    with torch.no_grad():
        expected = theirs(ids).logits
        quark.export_safetensors(theirs, str(tmp_path))
        ours = pm.load(tmp_path, "cpu", dtype=torch.float32)
        assert isinstance(ours.model.layers[0].mlp.down_proj.weight, pm.Weight)
        errors = (ours(ids).logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    # An activation that lies between two codes may go either way.
    assert errors.median() < 1e-5
    assert errors.max() < 5e-3
