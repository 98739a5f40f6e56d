"""Has AutoRound and Quark write their fixtures in tests/checkpoints/fixtures.

    python -m tests.producers.record

Each quantizes a tiny random Llama. One matrix is kept, with the producer's own decoding of it.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from tests.checkpoints.cut import record_expected
from tests.checkpoints.samples import DOWN, FIXTURES, describe
from tests.models import tiny

_SIZES = {"hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 4}


def llama() -> torch.nn.Module:
    return tiny.build(dtype=torch.float32, num_hidden_layers=1, **_SIZES)


def auto_round(folder: Path, **options) -> Tensor:
    from auto_round import AutoRound

    from tests.producers.test_auto_round import decoded

    tiny.save_tokenizer(folder / "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    producer = AutoRound(
        llama(), tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options
    )
    producer.quantize_and_save(str(folder), format="auto_round")
    (saved,) = (path.parent for path in folder.rglob("config.json"))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        saved,
        dtype=torch.float32,
        quantization_config=transformers.AutoRoundConfig(backend="torch"),
    )
    with torch.no_grad():
        dense = decoded(theirs.get_submodule(DOWN))
    # It multiplies integers by their scales in float16.
    return dense.half() if options["scheme"].startswith("W") else dense


def quark(folder: Path, scheme: str) -> Tensor:
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    producer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme=scheme))
    theirs = producer.freeze(
        producer.quantize_model(llama(), torch.utils.data.DataLoader(tiny.IDS))
    )
    dense = theirs.get_submodule(DOWN).weight.detach().clone()  # which freezing has rounded
    with torch.no_grad():
        export_safetensors(theirs, str(folder))
    return dense


EXPORTS = {
    "auto-round-w4a16": lambda folder: auto_round(folder, scheme="W4A16", group_size=64),
    "auto-round-mxfp4": lambda folder: auto_round(folder, scheme="MXFP4"),
    "quark-uint4": lambda folder: quark(folder, "uint4_wo_32"),
    "quark-mxfp4": lambda folder: quark(folder, "mxfp4_weight_only"),
}


def main() -> None:
    for name, export in EXPORTS.items():
        (target := FIXTURES / name).mkdir(exist_ok=True)
        with TemporaryDirectory() as folder:
            dense = export(Path(folder))
            (config,) = Path(folder).rglob("config.json")
            shutil.copyfile(config, target / config.name)
            tensors = load_file(config.with_name("model.safetensors"))
            kept = {key: tensor for key, tensor in tensors.items() if key.startswith(DOWN)}
            save_file(kept, target / "model.safetensors")
        record_expected({name: {f"{DOWN}.weight": describe(dense)}})


if __name__ == "__main__":
    main()
