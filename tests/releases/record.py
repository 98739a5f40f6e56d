"""Records what later releases must still run and open: `python -m tests.releases.record`.

Each version gets a folder here, which is never changed once that version is out.
"""

import json
import pickle
import pickletools
import tomllib
from pathlib import Path

import torch
from safetensors.torch import save_file

import packmul as pm
from packmul.models import gating
from packmul.nn.joint import join
from packmul.nn.variants import NormedMoE
from tests.checkpoints.folders import normal
from tests.models import families, tiny
from tests.pages import read
from tests.releases import interface

VERSION = tomllib.loads(read("pyproject.toml"))["project"]["version"]

# With K of 64 and 96, groups of 64 need our extension of compressed-tensors.
FOLDERS = {
    "compressed-tensors": ("llama", "int4", {"group_size": 64, "symmetric": False}),
    "compressed-tensors-experts": ("mixtral", "mxfp4", {}),
    "own-format": ("qwen2", "nf4", {}),
    "own-format-experts": ("gpt_oss", "int3", {"group_size": 32}),
    "own-format-head": ("llama", "int4", {"head": "int8"}),
}
# Pickles of these families' models name classes of their own.
VARIANTS = ("llama4_text", "jetmoe")
STATE_DICT_OF = "compressed-tensors"
ROUNDINGS = {
    "folded": {"activations": "fp8_folded"},
    "clipped": {"activations": "fp8", "activation_bound": 0.5},
    "power_of_two": {"activations": "fp8", "activation_rounding": "rceil"},
}


def quantized(name: str):
    architecture, format, options = FOLDERS[name]
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 1}
    dense = tiny.build(architecture, **sizes, tie_word_embeddings="head" in options)
    return pm.quantize_model(dense, format, **options)


def layers() -> torch.nn.ModuleDict:
    """Only our own classes, as transformers makes no promise for its pickles."""

    def linear(seed: int) -> pm.Linear:
        return pm.Linear(pm.quantize(normal(16, 32, seed=seed), "int4"), normal(16, seed=seed + 1))

    gate, up = linear(2), linear(4)
    join([gate, up], pm.swiglu)
    experts = pm.MoE.from_dense(normal(2, 32, 32), normal(2, 32, 16), "fp8", epilogue=pm.geglu)
    found = {"plain": linear(0), "gate": gate, "up": up, "moe": experts}
    parts = pm.quantize(normal(16, 32, seed=6), "int4").unpack()
    for name, rounding in ROUNDINGS.items():
        found[name] = pm.Linear(pm.pack(**parts | rounding))
    return torch.nn.ModuleDict(found)


@torch.no_grad()
def outputs(modules: torch.nn.ModuleDict, x: torch.Tensor) -> torch.Tensor:
    routing = torch.tensor([[0], [1], [0]]), torch.tensor([[1.0], [0.5], [2.0]])
    results = [m(x, *routing) if isinstance(m, pm.MoE) else m(x) for m in modules.values()]
    return torch.cat(results, 1)


def pickled_names(*objects: object) -> list[str]:
    """Those of packmul's classes and functions by which pickles of the objects find them."""
    steps = pickletools.genops(pickle.dumps(objects, protocol=2))
    names = {name.replace(" ", ":") for code, name, _ in steps if code.name == "GLOBAL"}
    return sorted(name for name in names if name.startswith("packmul."))


def record(folder: Path) -> None:
    folder.mkdir()
    models, x = {name: quantized(name) for name in FOLDERS}, normal(3, 32, seed=9)
    for name, model in models.items():
        pm.save(model, folder / name)
    torch.save(models[STATE_DICT_OF].state_dict(), folder / "state_dict.pt")
    torch.save(modules := layers(), folder / "layers.pt")

    expected = {name: tiny.logits(tiny.dequantized(model)) for name, model in models.items()}
    save_file(expected | {"x": x, "layers": outputs(modules, x)}, folder / "expected.safetensors")

    gates = [pm.clamped_swiglu, gating.tanh_geglu, gating.reglu, gating.limited_swiglu]
    gates += [gating.shifted_swiglu, gating.squared_relu, gating.capped_swiglu]
    others = [NormedMoE, *(pm.quantize_model(families.build(each), "int4") for each in VARIANTS)]
    config = pm.PackmulConfig(pm.Codebook([-1, 1]))
    names = {
        "functions": {name: " ".join(words) for name, words in interface.functions().items()},
        "commands": {name: " ".join(words) for name, words in interface.commands().items()},
        "pickled": pickled_names(models, modules, gates, config, others),
    }
    (folder / "names.json").write_text(json.dumps(names, indent=2) + "\n")


if __name__ == "__main__":
    record(Path(__file__).with_name(VERSION))
