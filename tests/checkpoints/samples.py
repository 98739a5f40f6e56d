"""Checkpoints that the formats' own producers wrote. fixtures/README.md describes them.

`sample` gives a few rows of one, which the repository holds. `whole` gives the tiny Llama that they
were cut from. Those are too large for the repository, so a test that asks for one is skipped unless
`PACKMUL_TEST_CHECKPOINTS` names their folder.
"""

import hashlib
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import packmul as pm

DOWN = "model.layers.0.mlp.down_proj"
FIXTURES = Path(__file__).with_name("fixtures")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())

NAMES = list(EXPECTED)
MODELS = """
    awq-gemm-4bit bnb-nf4 bnb-nf4-dq ct-fp8-block ct-fp8-dynamic ct-mxfp4a16 ct-nvfp4a16 ct-w3a16
    ct-w4a16-asym ct-w4a16-sym ct-w8a16 ct-w8a8-int gguf-k-quants gguf-q4_0-q8_0 gptq-3bit
    gptq-4bit-actorder gptq-4bit-asym-v1 gptq-dynamic-2-4-8 modelopt-nvfp4
""".split()  # noqa: SIM905


def sample(name: str) -> Path:
    return FIXTURES / name


def whole(name: str) -> Path:
    if not (root := os.environ.get("PACKMUL_TEST_CHECKPOINTS")):
        pytest.skip("needs PACKMUL_TEST_CHECKPOINTS")
    return Path(root, name)


def describe(dense: torch.Tensor) -> dict:
    """Makes a matrix's entry in expected.json."""
    values = (dense.float() + 0.0).cpu().contiguous()  # which turns -0 into 0
    return {
        "dtype": str(dense.dtype).removeprefix("torch."),
        "shape": list(dense.shape),
        "sha256": hashlib.sha256(values.numpy()).hexdigest(),
    }


def assert_as_its_producer_decodes(weights: dict, name: str) -> None:
    """Checks the matrices of a sample."""
    for key, expected in EXPECTED[name].items():
        assert isinstance(weights[key], pm.Weight)
        assert describe(weights[key].dequantize(getattr(torch, expected["dtype"]))) == expected, key


def assert_whole_as_its_producer_decodes(weights: dict, name: str) -> None:
    for key, expected in load_file(whole(name) / "expected.safetensors").items():
        assert isinstance(weights[key], pm.Weight)
        assert weights[key].dequantize(expected.dtype).cpu().equal(expected), key
