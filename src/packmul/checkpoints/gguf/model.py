"""A GGUF model under Hugging Face's names, row order and config."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from packmul.checkpoints.contents import Contents, Matrix, Packed, Plain
from packmul.checkpoints.gguf.blocks import BLOCK_FORMATS, DENSE_TYPES, OTHER_TYPES, BlockFormat
from packmul.checkpoints.gguf.container import TensorInfo, read_header
from packmul.checkpoints.settings import Settings
from packmul.checkpoints.source import Source
from packmul.checkpoints.tensors import Entry

_ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3moe"]
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# For each architecture, the block that holds its router and experts, and their projections.
_EXPERTS = {
    "llama": ("block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"}),
    "qwen3moe": ("mlp", {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}),
}
_MIXTURE = re.compile(r"blk\.([0-9]+)\.ffn_(?:gate_inp|(gate|up|down)_exps)\.weight")
_ROPE_FACTORS = "rope_freqs.weight"
_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(\.gguf)$", re.IGNORECASE)


class GgufModel:
    def __init__(self, source: Source, file: str) -> None:
        names = [file]
        if part := _PART.search(file):
            stem, numbers = file[: part.start()], range(1, max(int(part[2]), 1) + 1)
            names = [f"{stem}-{number:05}-of-{part[2]}{part[3]}" for number in numbers]
        self.file, self.path = names[0], source.require(names[0])
        headers = [read_header(source.require(name)) for name in names]
        self.tensors = {info.name: info for _, infos in headers for info in infos}
        self.metadata = Settings(headers[0][0], str(self.path))
        if self.metadata.integer("split.count", default=1) > len(names):
            self.metadata.refuse("split.count", "the parts must be named ...-00001-of-0000N.gguf")
        self.architecture = self.metadata.choice("general.architecture", among=_ARCHITECTURES)

    @staticmethod
    def starts_a_model(file: str) -> bool:
        part = _PART.search(file)
        return not file.startswith("mmproj") and (part is None or int(part[1]) == 1)

    def contents(self) -> Contents:
        contents = Contents()
        for name, info in self.tensors.items():
            if self.architecture in _EXPERTS and (match := _MIXTURE.fullmatch(name)):
                contents.items |= self._mixture(info, match[1], match[2])
            else:
                contents.items[_translate(name)] = self._item(info)
        return contents

    def config(self) -> dict[str, Any]:
        if "token_embd.weight" not in self.tensors:
            raise ValueError(f"{self.path} lacks the tensor token_embd.weight")
        hidden, heads = self._size("embedding_length"), self._size("attention.head_count")
        head_dim = self._size("attention.key_length", hidden // heads)
        if self._size("rope.dimension_count", head_dim) != head_dim:
            self.metadata.refuse(self._key("rope.dimension_count"), f"it must be {head_dim}")
        return {
            "model_type": self.architecture,
            "dtype": "bfloat16",
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "hidden_size": hidden,
            "intermediate_size": self._size("feed_forward_length"),
            "num_hidden_layers": self._size("block_count"),
            "num_attention_heads": heads,
            "num_key_value_heads": self._size("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "max_position_embeddings": self._size("context_length"),
            "rms_norm_eps": self._number("attention.layer_norm_rms_epsilon"),
            "rope_parameters": self._rope(head_dim),
            "attention_bias": "blk.0.attn_q.bias" in self.tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in self.tensors,
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "bos_token_id": self.metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": self.metadata.get("tokenizer.ggml.eos_token_id"),
        } | self._experts_config()

    def _experts_config(self) -> dict[str, Any]:
        if self.architecture != "qwen3moe" and not self.metadata.get(self._key("expert_count")):
            return {}
        if self.architecture not in _EXPERTS:
            self.metadata.refuse(
                self._key("expert_count"), f"packmul reads the experts of {' and '.join(_EXPERTS)}"
            )
        count, top_k = self._size("expert_count"), self._size("expert_used_count")
        fields = {"num_experts_per_tok": top_k, "num_local_experts": count}
        if self.architecture == "llama":
            return {**fields, "model_type": "mixtral"}
        return {
            **fields,
            "model_type": "qwen3_moe",
            "moe_intermediate_size": self._size("expert_feed_forward_length"),
            "norm_topk_prob": True,  # the file has no key for it: llama.cpp always does
        }

    def _mixture(
        self, info: TensorInfo, layer: str, projection: str | None
    ) -> dict[str, Plain | Packed]:
        """A router, or else each expert of a projection, under a name of its own."""
        block, names = _EXPERTS[self.architecture]
        prefix = f"model.layers.{layer}.{block}"
        if projection is None:
            return {f"{prefix}.gate.weight": self._item(info)}
        count = self._size("expert_count")
        if len(info.shape) != 3 or info.shape[0] != count or 0 in info.shape:
            raise ValueError(
                f"{info.name} in {info.path} has shape {list(info.shape)}; "
                f"its metadata calls for {count} matrices"
            )
        _, n, k = info.shape
        rows = _entry(replace(info, shape=(count * n, k)))
        entries = map(replace(rows, shape=(count, n, rows.shape[1])).expert, range(count))
        format = BLOCK_FORMATS.get(info.type)
        return {
            f"{prefix}.experts.{expert}.{names[projection]}.weight": (
                Plain(entry) if format is None else _weight(entry, format, None)
            )
            for expert, entry in enumerate(entries)
        }

    def _key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def _size(self, name: str, default: int | None = None) -> int:
        size = self.metadata.integer(self._key(name), default=default)
        if size <= 0:
            self.metadata.refuse(self._key(name), "it must be positive")
        return size

    def _number(self, name: str, default: float | None = None) -> float:
        value = self.metadata.get(self._key(name)) or default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            self.metadata.refuse(self._key(name), "it must be a positive number")
        return float(value)

    def _rope(self, head_dim: int) -> dict[str, Any]:
        theta = self._number("rope.freq_base", 10000)
        kinds = ["none", "linear", "yarn"]
        kind = self.metadata.choice(self._key("rope.scaling.type"), among=kinds, default="none")
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
        if kind != "none":
            rope |= {"rope_type": kind, "factor": self._number("rope.scaling.factor")}
        if kind == "yarn":
            original = self._size("rope.scaling.original_context_length")
            rope["original_max_position_embeddings"] = original
        if _ROPE_FACTORS in self.tensors:
            rope |= _llama3_rope(_entry(self.tensors[_ROPE_FACTORS]), theta, head_dim)
        return rope

    def _item(self, info: TensorInfo) -> Plain | Packed:
        entry, reorder = _entry(info), self._row_order(info)
        if info.type in DENSE_TYPES:
            return Plain(entry, reorder)
        return _weight(entry, BLOCK_FORMATS[info.type], reorder)

    def _row_order(self, info: TensorInfo) -> Callable[[Tensor], Tensor] | None:
        """llama.cpp rotates adjacent pairs of a Llama head; transformers pairs its two halves."""
        match = re.fullmatch(r"blk\.[0-9]+\.attn_([qk])\.(weight|bias)", info.name)
        if self.architecture != "llama" or match is None:
            return None
        heads = self._size("attention.head_count")
        if match[1] == "k":
            heads = self._size("attention.head_count_kv", heads)
        if info.shape[0] % (2 * heads):
            raise ValueError(
                f"{info.name} in {info.path} has {info.shape[0]} rows, "
                f"which do not make the {heads} heads of its metadata"
            )
        return lambda rows: rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def _translate(name: str) -> str:
    """A name that Hugging Face has no word for stays as it is."""
    module, _, parameter = name.rpartition(".")
    if module in _MODULES:
        return f"{_MODULES[module]}.{parameter}"
    if (match := re.fullmatch(r"blk\.([0-9]+)\.(\w+)", module)) and match[2] in _LAYER_MODULES:
        return f"model.layers.{match[1]}.{_LAYER_MODULES[match[2]]}.{parameter}"
    return name


def _entry(info: TensorInfo) -> Entry:
    """A quantized matrix is `[N, bytes]`."""
    shape, place = info.shape, f"{info.name} in {info.path}"
    if info.type in BLOCK_FORMATS:
        format = BLOCK_FORMATS[info.type]
        if len(shape) != 2 or 0 in shape or shape[1] % format.weights:
            raise ValueError(
                f"{place} has shape {list(shape)}; packmul reads {format.name} as a matrix whose "
                f"rows are a multiple of {format.weights} long"
            )
        shape = (shape[0], shape[1] // format.weights * format.bytes)
    elif info.type not in DENSE_TYPES:
        known = ", ".join(format.name for format in BLOCK_FORMATS.values())
        raise ValueError(
            f"{place} has type {OTHER_TYPES.get(info.type, info.type)}; "
            f"packmul implements {known}, F16, BF16 and F32"
        )
    dtype = DENSE_TYPES.get(info.type, torch.uint8)
    if info.offset + math.prod(shape) * dtype.itemsize > info.path.stat().st_size:
        raise ValueError(f"{info.path} is truncated: it ends before {info.name} does")
    return Entry(info.name, info.path, info.offset, shape, dtype)


def _weight(
    entry: Entry, format: BlockFormat, reorder: Callable[[Tensor], Tensor] | None
) -> Packed:
    n, k = entry.shape[0], entry.shape[1] // format.bytes * format.weights

    def open() -> Matrix:
        stored = entry.read if reorder is None else reorder(entry.read()).__getitem__
        return Matrix(format.scheme, n, k, lambda span: format.rows(stored(span)))

    return Packed(entry, open)


def _llama3_rope(entry: Entry, theta: float, head_dim: int) -> dict[str, Any]:
    """GGUF keeps only what each frequency is divided by, so the settings are worked back."""
    divisors = entry.check_shape([head_dim // 2], cause="the metadata").read().double()
    factor, low, high, context = float(divisors.max()), 1.0, 4.0, 8192
    frequencies = theta ** -(torch.arange(0, head_dim, 2, device="cpu").double() / head_dim)
    kept = ((context * frequencies / math.tau - low) / (high - low)).clamp(0, 1)
    if not (factor >= 1 and torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), 1e-4)):
        raise ValueError(
            f"{entry} scales RoPE in another way than Llama 3, which packmul implements"
        )
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": context,
    }
