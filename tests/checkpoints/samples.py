"""Checkpoints that the formats' own producers wrote.

Most are whole tiny Llamas, which are too large for the repository. `PACKMUL_TEST_CHECKPOINTS` names
their folder, and the tests that need them are skipped without it. Each has `expected.safetensors`,
its producer's decoding of a few matrices.
"""

import functools
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import packmul as pm

DOWN = "model.layers.0.mlp.down_proj"
FIXTURES = Path(__file__).with_name("fixtures")
_DIGESTS = json.loads((FIXTURES / "expected.json").read_text())

MODELS = """
    awq-gemm-4bit bnb-nf4 bnb-nf4-dq ct-fp8-block ct-fp8-dynamic ct-mxfp4a16 ct-nvfp4a16 ct-w3a16
    ct-w4a16-asym ct-w4a16-sym ct-w8a16 ct-w8a8-int gguf-k-quants gguf-q4_0-q8_0 gptq-3bit
    gptq-4bit-actorder gptq-4bit-asym-v1 gptq-dynamic-2-4-8 modelopt-nvfp4
""".split()  # noqa: SIM905
NAMES = [*MODELS, *_DIGESTS]


def whole(name: str) -> Path:
    if name in _DIGESTS:
        return FIXTURES / name
    if not (root := os.environ.get("PACKMUL_TEST_CHECKPOINTS")):
        pytest.skip("needs PACKMUL_TEST_CHECKPOINTS")
    return Path(root, name)


def sample(name: str) -> Path:
    """The settings, and the tensors of `DOWN` alone. A GGUF file stays whole."""
    return whole(name) if name in _DIGESTS or name.startswith("gguf") else Path(_cut(name).name)


@functools.cache  # which keeps the folder until the process ends
def _cut(name: str) -> tempfile.TemporaryDirectory:
    source, folder = whole(name), tempfile.TemporaryDirectory()
    for path in source.glob("*config.json"):
        if not path.name.startswith(("tokenizer", "generation")):
            shutil.copyfile(path, Path(folder.name, path.name))
    tensors = load_file(source / "model.safetensors")
    kept = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{DOWN}.")}
    save_file(kept, Path(folder.name, "model.safetensors"))
    return folder


def assert_as_its_producer_decodes(weights: dict, name: str, everything: bool = False) -> None:
    if name in _DIGESTS:
        for key, expected in _DIGESTS[name].items():
            dense = weights[key].dequantize(getattr(torch, expected["dtype"])).cpu()
            assert list(dense.shape) == expected["shape"]
            assert hashlib.sha256((dense.float() + 0.0).numpy()).hexdigest() == expected["sha256"]
        return
    matrices = load_file(whole(name) / "expected.safetensors")
    for key in matrices if everything else [f"{DOWN}.weight"]:
        assert isinstance(weights[key], pm.Weight)
        assert weights[key].dequantize(matrices[key].dtype).cpu().equal(matrices[key]), key
