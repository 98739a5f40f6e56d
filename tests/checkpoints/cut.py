"""Cuts the fixtures out of the producers' whole checkpoints.

    python -m tests.checkpoints.cut $PACKMUL_TEST_CHECKPOINTS

It only slices tensors, and never runs packmul. fixtures/README.md says what the results hold.
"""

import json
import shutil
import sys
from pathlib import Path

import gguf
from safetensors.torch import load_file, save_file
from torch import Tensor

from tests.checkpoints.samples import DOWN, FIXTURES, MODELS, describe

_ROWS_BEFORE, _ROWS = 256, 64
_SETTINGS = ("config.json", "quantize_config.json", "hf_quant_config.json")
_NO_ROWS = ("g_idx", "quant_map", "input_scale", "weight_scale_2", "weight_global_scale")


def first_rows(key: str, tensor: Tensor, rows: int) -> Tensor:
    """Slices one part of a quantized matrix, whose rows may be packed or flattened."""
    if key.endswith(_NO_ROWS):
        return tensor
    if key.endswith("weight_shape"):
        return tensor.new_tensor([rows, tensor[1]])
    if "quant_state" in key:  # bitsandbytes stores JSON as bytes
        state = json.loads(bytes(tensor.tolist()))
        state["shape"][0] = rows
        return tensor.new_tensor([*json.dumps(state).encode()])
    dim = 1 if key.endswith(("qweight", "qzeros", ".scales")) else 0  # GPTQ and AWQ transpose
    return tensor.narrow(dim, 0, tensor.shape[dim] * rows // _ROWS_BEFORE).contiguous()


def cut_safetensors(source: Path, target: Path, rows: int) -> None:
    for name in _SETTINGS:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
    tensors = load_file(source / "model.safetensors")
    kept = {key: first_rows(key, t, rows) for key, t in tensors.items() if key.startswith(DOWN)}
    save_file(kept, target / "model.safetensors")


def cut_gguf(source: Path, target: Path, rows: int) -> None:
    reader = gguf.GGUFReader(source / "model.gguf")
    writer = gguf.GGUFWriter(target / "model.gguf", "llama")
    for key, field in reader.fields.items():
        if key.startswith("llama."):
            writer.add_key_value(key, field.contents(), field.types[0])
    kept = {"blk.0.attn_q.weight": None, "blk.0.attn_v.weight": None, "blk.0.ffn_down.weight": rows}
    for tensor in reader.tensors:
        if tensor.name in kept:
            blocks = tensor.data[: kept[tensor.name]]
            writer.add_tensor(tensor.name, blocks, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def cut(source: Path, target: Path) -> dict[str, dict]:
    """Writes one fixture, and describes the producer's decoding of its matrices."""
    target.mkdir(exist_ok=True)
    rows = _ROWS_BEFORE if source.name == "ct-fp8-block" else _ROWS  # two rows of blocks
    expected = load_file(source / "expected.safetensors")
    down = {f"{DOWN}.weight": expected[f"{DOWN}.weight"][:rows]}
    is_gguf = (source / "model.gguf").exists()
    (cut_gguf if is_gguf else cut_safetensors)(source, target, rows)
    return {key: describe(dense) for key, dense in (expected | down if is_gguf else down).items()}


def record_expected(new: dict[str, dict]) -> None:
    path = FIXTURES / "expected.json"
    entries = json.loads(path.read_text()) | new
    lines = [f" {json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_expected({name: cut(Path(sys.argv[1], name), FIXTURES / name) for name in MODELS})
