"""Has the real AutoRound quantize a model, and compares packmul with AutoRound's own layers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import packmul as pm

auto_round = pytest.importorskip("auto_round")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs into the forest. " * 4
MIXED = {"model.layers.0.mlp.up_proj": {"bits": 8}, "k_proj": {"bits": 2, "group_size": 32}}
EXPORTS = {
    "default": {"group_size": 64},
    "mixed": {"group_size": 64, "layer_config": MIXED},
    "mixed asymmetric": {"group_size": 64, "sym": False, "layer_config": MIXED},
    "3 bits": {"scheme": "W3A16", "group_size": 64},
    "5 bits": {"scheme": "W5A16", "group_size": 64, "sym": False},
    "mxfp4": {"scheme": "MXFP4"},
    "mxfp4, rounding up": {"scheme": "MXFP4_RCEIL"},
    "mxfp8": {"scheme": "MXFP8"},
    "nvfp4": {"scheme": "NVFP4"},
    "static fp8": {"scheme": "FP8_STATIC"},
}


def decoded(layer):
    """Returns the weight that one of AutoRound's layers multiplies by."""
    if hasattr(layer, "dequant_weight_online"):
        return layer.dequant_weight_online().float()
    return layer(torch.eye(getattr(layer, "infeatures", None) or layer.in_features)).T


def export(parent, options):
    """Quantizes two blocks by rounding to nearest, which gives the files of a tuned model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    dense = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=2)
    calibration = {"dataset": [TEXT], "nsamples": 1, "seqlen": 32, "batch_size": 1}
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"} | options
    producer = auto_round.AutoRound(dense, tokenizer, **calibration, **options)
    producer.quantize_and_save(str(parent), format="auto_round")
    (folder,) = (path.parent for path in parent.rglob("config.json"))
    weights = {k: w for k, w in pm.load_weights(folder).items() if isinstance(w, pm.Weight)}
    assert len(weights) == 14
    return folder, weights, tokenizer(TEXT, return_tensors="pt").input_ids


def test_an_asymmetric_export_decodes_as_in_auto_round(tmp_path):
    """It has AWQ's layout, for which AutoRound has a decoder but no layer on a CPU."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    folder, weights, _ = export(tmp_path, {"group_size": 64, "sym": False})
    stored = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    for key, weight in weights.items():
        parts = (stored[key.replace("weight", part)] for part in ("qweight", "qzeros", "scales"))
        assert weight.dequantize(torch.float16).equal(dequantize_gemm(*parts, 4, 64).T)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_runs_as_in_auto_round(tmp_path, name):
    folder, weights, ids = export(tmp_path, EXPORTS[name])
    backend = transformers.AutoRoundConfig(backend="torch")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=backend
    )
    ours = pm.load(folder, "cpu", dtype=torch.float32)
    # AutoRound multiplies integers by their scales in float16, and FP8 in bfloat16.
    rtol = 2**-7 if name == "static fp8" else 2**-10
    with torch.no_grad():
        for key, weight in weights.items():
            expected = decoded(theirs.get_submodule(key.removesuffix(".weight")))
            found = weight.dequantize(torch.float32)
            torch.testing.assert_close(found, expected, rtol=rtol, atol=2**-24)
        found, expected = ours(ids).logits, theirs(ids).logits
    error = ((found - expected).norm() / expected.norm()).item()
    print(f"{name}: the logits differ by {error:.1e}")
    assert error < (2e-2 if name == "static fp8" else 2e-3)
