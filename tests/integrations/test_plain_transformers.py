"""transformers, in a process without packmul, gives our logits for what we save, or raises."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import packmul as pm
from packmul.checkpoints.engines import GUARD
from tests.models import families, tiny
from tests.models.families import CONV1D, DENSE, EXPERTS, STACKED

FAMILIES = DENSE | CONV1D | EXPERTS | STACKED

# compressed-tensors decodes NVFP4 to bfloat16, so it runs no other model.
RECIPES = {
    "int4": (torch.float32, {"format": "int4", "group_size": 32}),
    "fp8": (torch.float32, {"format": "fp8"}),
    "nvfp4": (torch.bfloat16, {"format": "nvfp4"}),
}
BY_GROUP = {"activations": "fp8", "activation_scale": "group"}
# More ways to save a mixture: those that transformers would misread, and those that it reads.
MISREAD = {
    "zero points": (torch.float32, {"format": "int4", "group_size": 32, "symmetric": False}),
    "two group sizes": (torch.float32, {"format": "int4", "group_size": 64}),
    "dense experts": (torch.float32, {"format": "int4", "group_size": 32, "skip": "experts"}),
    "fp8 groups": (torch.float32, {"format": "fp8", "group_size": 16}),
    "mxfp8": (torch.bfloat16, {"format": "mxfp8"}),
    "4-bit activations": (torch.bfloat16, {"format": "mxfp4", "activations": "mxfp4"}),
    "short groups of x": (torch.float32, {"format": "fp8", **BY_GROUP}),
    "two formats": (torch.float32, {"format": {"down_proj": "int8", "*": "int4"}}),
    "own format": (torch.float32, {"format": "nf4"}),
    "save_pretrained": (torch.float32, {"format": "int4"}),
}
READ = {
    "mixed": (torch.float32, {"format": {"v_proj": "int8", "o_proj": "int3", "*": "int4"}}),
    "int8 by row": (torch.float32, {"format": "int8", "group_size": None}),
    "mxfp4": (torch.bfloat16, {"format": "mxfp4"}),
}
CASES = [(family, recipe) for family in FAMILIES for recipe in RECIPES]
CASES += [(family, "int4") for family in families.OTHERS]
CASES += [("mixtral", recipe) for recipe in MISREAD | READ]


def must_open(family, recipe):
    return family in DENSE or (family in EXPERTS and recipe not in ("nvfp4", *MISREAD))


def quantized(family, recipe):
    dtype, options = (RECIPES | MISREAD | READ)[recipe]
    return pm.quantize_model(families.build(family, dtype), **options)


def test_it_gives_our_logits_or_raises(tmp_path):
    """It is one test, so that parallel workers do not each repeat the saving."""
    pytest.importorskip("compressed_tensors")
    assert len(FAMILIES) >= 25
    expected = {}
    for family, recipe in CASES:
        model, folder = quantized(family, recipe).eval(), tmp_path / f"{family}, {recipe}"
        model.save_pretrained(folder) if recipe == "save_pretrained" else pm.save(model, folder)
        with torch.no_grad():
            expected[family, recipe] = model(tiny.IDS, use_cache=False).logits
    torch.save(tiny.IDS, tmp_path / "ids.pt")
    reader = Path(__file__).with_name("plain_reader.py")
    subprocess.run([sys.executable, "-P", reader], cwd=tmp_path, check=True)
    results, faults = torch.load(tmp_path / "results.pt"), {}
    for (family, recipe), ours in expected.items():
        theirs = results[f"{family}, {recipe}"]
        if isinstance(theirs, str):
            if must_open(family, recipe) or GUARD["transformers_weights"] not in theirs:
                faults[family, recipe] = theirs
            continue
        error = ((theirs - ours).float().norm() / ours.float().norm()).item()
        # transformers 5.17 decodes FP8 experts to bfloat16, whatever the model's dtype.
        is_exact = ours.dtype == torch.float32 and not (family in EXPERTS and recipe == "fp8")
        if not error < (1e-5 if is_exact else 0.03):
            faults[family, recipe] = error
    assert not faults
