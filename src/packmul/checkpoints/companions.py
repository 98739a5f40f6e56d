"""The files beside a model's weights: which are carried over, and which an overwrite outdates."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path

from packmul.checkpoints.reading import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, SIDE_CONFIGS
from packmul.checkpoints.source import MAX_CONFIG_BYTES, Source
from packmul.checkpoints.tensors import INDEX, MAX_INDEX_BYTES

_SHARD = "-[0-9]*-of-*[0-9]"
# The names under which transformers and vLLM look for weights, and for how they are quantized.
_WEIGHTS = (
    "model.safetensors", f"model{_SHARD}.safetensors", INDEX, "pytorch_model.bin",
    f"pytorch_model{_SHARD}.bin", "pytorch_model.bin.index.json", "consolidated*.safetensors",
    "consolidated.safetensors.index.json", "gptq_model*.safetensors", *SIDE_CONFIGS,
)  # fmt: skip
# The same weights for other runtimes, in other precisions, or from earlier in the training.
_EXPORTS = (
    "model.*.safetensors", "model.safetensors.index.*.json", "pytorch_model.*.bin", "model.pt",
    "model.pth", "*consolidated*.pt", "*consolidated*.pth", "*.gguf", "*.onnx", "*.onnx?data*",
    "*.tflite", "*.nemo", "*.ckpt", "*.ckpt.*", "*.mlpackage/*", "tf_model*", "flax_model*",
    "rust_model.ot", "*openvino_model*", "original/*.safetensors*", "original/*.pt*", "metal/*.bin",
    "checkpoint-[0-9]*/*.safetensors*", "checkpoint-[0-9]*/*.bin", "checkpoint-[0-9]*/*.pt",
)  # fmt: skip
_ADAPTER = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
_TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tokenizer.model.v[0-9]*",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt",
    "spiece.model", "spm.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
_SETTINGS = (
    "*processor_config.json", "audio_tokenizer_config.json", "params.json", "modules.json",
    "sentence_bert_config.json", "config_sentence_transformers.json", "custom_generate/*.py",
    "custom_generate/requirements.txt",
)  # fmt: skip
# The fields of a config in which two saves of one model may differ.
_INCIDENTAL = {
    "_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache", "quantization",
    "quantization_config",
}  # fmt: skip


def outdated(folder: Path, *, tokenizer: bool, settings: bool) -> list[Path]:
    """Returns the files in `folder` that a reader would take for part of a new model there.

    `tokenizer` and `settings` say whether the new model brings its own.
    """
    patterns = [*_WEIGHTS, *(_TOKENIZER if tokenizer else ()), *(_SETTINGS if settings else ())]
    # Where there is no model, these are waiting for the one that is being saved.
    if settings or (folder / CONFIG).exists():
        patterns += [*_ADAPTER, "generation_config.json"]
    return [path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern)]


def companions(source: Source, target: Path) -> dict[Path, Path]:
    """Returns the path of every file of a model but its weights, by its name in the folder.

    A single file of weights may lie anywhere, so it brings only files with well-known names.
    """
    if source.file is not None:
        names = [name for name in (*_TOKENIZER, *_SETTINGS) if "*" not in name]
        names += ["preprocessor_config.json", "processor_config.json"]
        return {Path(name): path for name in names if (path := source.find(name, rare=True))}
    left_out = [CONFIG, *_WEIGHTS, *_EXPORTS]
    if source.find(INDEX, rare=True):
        left_out += {*source.read_json(INDEX, MAX_INDEX_BYTES).get("weight_map", {}).values()}
    folder = source.require(CONFIG).parent  # for a hub id, that is in the cache
    is_remote = not Path(source.place).is_dir()
    if is_remote:  # the small files come first, as they tell which weights are needed
        source.hub.complete(source.place, folder, [*left_out, *(f"*/{n}" for n in _WEIGHTS)])
    for copy in _copies(folder, [*_walk(folder, {target})]):
        left_out += [f"{escape(copy.as_posix())}/{name}" for name in (*_WEIGHTS, *_EXPORTS)]
    if is_remote:
        source.hub.complete(source.place, folder, left_out)
    files = {path.relative_to(folder): path for path in _walk(folder, {target})}
    return {name: path for name, path in files.items() if not _matches(name, left_out)}


def _copies(folder: Path, files: list[Path]) -> Iterator[Path]:
    """Yields the subfolders that hold the same model again, and to which nothing can refer.

    A model of another kind may be a part that some library opens by a fixed name. Custom code may
    open any folder.
    """
    if any(path.suffix == ".py" for path in files):
        return
    settings = (path for path in files if path.parent == folder and path.suffix == ".json")
    text = "".join(_text(path) for path in settings if path.name not in (*_TOKENIZER, INDEX))
    named, model = {*re.split(r'["/\\]', text)}, _description(folder / CONFIG)
    for path in files:
        *folders, name = path.relative_to(folder).parts
        # JSON may spell other characters as escapes, so a name with any could go unnoticed.
        is_free = folders and named.isdisjoint(folders) and "".join(folders).isascii()
        if name == CONFIG and is_free and model and _description(path) == model:
            yield Path(*folders)


def _description(config: Path) -> object:
    """Returns the fields that say which model this is, or None if they cannot be read."""
    with suppress(ValueError, RecursionError):
        return json.loads(
            _text(config),
            object_hook=lambda fields: {n: fields[n] for n in {*fields} - _INCIDENTAL},
        )
    return None


def _text(path: Path) -> str:
    with path.open(errors="replace", encoding="utf-8-sig") as file:
        return file.read(MAX_CONFIG_BYTES)


def _walk(folder: Path, avoided: set[Path]) -> Iterator[Path]:
    """It follows links, but enters neither a folder that it is already in nor a hidden one."""
    avoided = avoided | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif path.is_dir() and not path.name.startswith(".") and path.resolve() not in avoided:
            yield from _walk(path, avoided)


def _matches(name: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.as_posix(), pattern) for pattern in patterns)
