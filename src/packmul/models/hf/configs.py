"""Makes transformers' configs from a checkpoint's, and finds the model's class.

It refuses a config whose counts are absurd, and names the key at fault in an impossible one.
"""

import contextlib
import copy
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from packmul.checkpoints import Checkpoint, limits
from packmul.checkpoints.reading import QUANTIZATION_KEYS
from packmul.models.families import FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_BLOCKS = "layers?|blocks?|stages|flows|codebooks|quantizers|hidden_groups|layers_per_stack"
_LAYERS = rf"(\w+_)?(num|n)_(\w+_)?({_BLOCKS})|(\w*(en|de)coder\w*_)?(layers|depths?)"
_HEADS = r"(\w+_)?(num|n)_(\w+_)?heads?|(\w+_)?attention_heads"
_EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts"
_WIDTHS = r"(\w+_)?(hidden_size|intermediate_size|head_dim|vocab_size)|n_embd|n_inner|d_model|d_ff"
_POSITIONS = r"max_position_embeddings|n_positions"
_LONGEST_KEY = 100  # the patterns backtrack
_SCALED_ROPE = ("linear", "dynamic", "yarn", "llama3")
_LIMITS = {
    _LAYERS: limits.MAX_LAYERS,
    _HEADS: limits.MAX_HEADS,
    _EXPERTS: limits.MAX_EXPERTS,
    "num_labels": limits.MAX_LABELS,
    _WIDTHS: limits.MAX_WIDTH,
    _POSITIONS: limits.MAX_SIZE,
}
# Some architectures say with 0 or -1 that they lack a part, so these are only suspects.
_SIZES = rf"{_EXPERTS}|{_POSITIONS}|num_(attention|key_value)_heads|n_heads?|num_heads|" + (
    "(moe_)?intermediate_size|hidden_size|head_dim|vocab_size|n_embd|d_model|d_ff"
)


def config_file(checkpoint: Checkpoint) -> str:
    gguf = checkpoint.gguf
    return os.path.join(checkpoint.source.place, "config.json") if gguf is None else str(gguf.path)


def read_config(checkpoint: Checkpoint) -> "PreTrainedConfig":
    from transformers import CONFIG_MAPPING, AutoConfig

    if not (fields := _without_quantization(checkpoint.config)):
        checkpoint.source.require("config.json")
    model_type = str(fields.get("model_type"))
    fields["model_type"] = model_type if model_type in CONFIG_MAPPING else model_type.lower()
    if fields["model_type"] not in CONFIG_MAPPING:
        fields["model_type"] = known_type(fields)
    if fields["model_type"] is None:
        raise ValueError(
            f"config.json of {checkpoint.source} has model_type {model_type!r}, which this "
            "transformers does not know; packmul never runs a model's own code"
        )
    fields.pop("transformers_weights", None)  # which is about these files, and not the model
    check_config(fields, file := config_file(checkpoint))
    # AutoConfig's rules apply only to files, and it cannot read one that starts with a BOM.
    with TemporaryDirectory() as folder, naming_the_key(fields, file):
        Path(folder, "config.json").write_text(json.dumps(fields))
        try:
            config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each architecture validates in its own way
            raise ValueError(f"config.json of {checkpoint.source} is invalid: {error}") from error
    config.name_or_path = str(checkpoint.source)
    return config


def _without_quantization(fields: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings that transformers would hand to the producer's package."""
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key.lower() not in QUANTIZATION_KEYS
    }


def model_class(config: "PreTrainedConfig") -> type["PreTrainedModel"]:
    """Finds the class that the checkpoint was saved from, or else the likeliest one."""
    import transformers

    if (kind := _first_class(config.architectures or ())) is not None:
        return kind
    # Encoders have a causal class too, which their checkpoints do not fit.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    causal = [] if is_encoder else [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    for mapping in (*causal, transformers.MODEL_MAPPING):
        if isinstance(found := mapping.get(type(config), None), type):
            return found
    raise ValueError(f"config.json names no class of transformers: {config.architectures}")


def empty_model(kind: type["PreTrainedModel"], config: "PreTrainedConfig") -> "PreTrainedModel":
    """Builds the model on the meta device, for its names and shapes."""
    try:
        with torch.device("meta"):
            return kind(copy.deepcopy(config))
    except ImportError:
        raise
    except Exception as error:  # each architecture fails in its own way
        raise ValueError(f"config.json of {config.name_or_path} is invalid: {error}") from error


def known_type(fields: dict[str, Any]) -> str | None:
    """Finds the architecture behind a `model_type` that transformers does not know.

    It is that of the class which the config names, unless the model brings its own code.
    """
    from transformers import CONFIG_MAPPING

    names = [f"{key}Model" for key, row in FAMILIES.items() if fields["model_type"] in row.aliases]
    if not names and not fields.get("auto_map") and isinstance(fields.get("architectures"), list):
        names = fields["architectures"]
    kind = _first_class(names)
    model_type = None if kind is None else getattr(kind.config_class, "model_type", None)
    return model_type if model_type in CONFIG_MAPPING else None


def _first_class(names: Iterable[object]) -> type["PreTrainedModel"] | None:
    import transformers

    kinds = (getattr(transformers, str(name), None) for name in names)
    base = transformers.PreTrainedModel
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, base)), None)


def configure_generation(model: Any, checkpoint: Checkpoint) -> None:
    from transformers import GenerationConfig

    own = model.generation_config
    if checkpoint.source.find("generation_config.json"):
        settings = checkpoint.source.read_json("generation_config.json")
        model.generation_config = GenerationConfig.from_dict(settings)
    elif checkpoint.gguf is None:  # older models keep those settings in config.json
        fields = _without_quantization(checkpoint.config)
        model.generation_config = GenerationConfig.from_model_config(fields)
        model.generation_config.update(defaults_only=True, **own.to_diff_dict())
    if checkpoint.gguf is not None:
        found = model.generation_config
        ends = _union(found.eos_token_id, own.eos_token_id)
        found.eos_token_id = ends if len(ends) > 1 else next(iter(ends), None)
        suppressed = _union(found.suppress_tokens, checkpoint.gguf.suppressed_tokens())
        found.suppress_tokens = suppressed or None


def _union(*groups: int | list[int] | None) -> list[int]:
    lists = [group if isinstance(group, list) else [group] for group in groups]
    return [*dict.fromkeys(token for tokens in lists for token in tokens if token is not None)]


def check_config(fields: dict[str, Any], file: str) -> None:
    """Comes before transformers, which makes a list or a module for each layer or label."""
    if not isinstance(names := fields.get("architectures") or [], list | str):
        _refuse(file, "architectures", names, "it must be a list of names")
    for prefix, section in _sections(fields):
        for key, value in section.items():
            values = value if isinstance(value, list) else [value]
            numbers = [number for number in values if type(number) in (int, float)]
            for number in {min(numbers), max(numbers)} if numbers else ():
                if rule := _broken_rule(key, number, section):
                    _refuse(file, prefix + key, number, rule)
        layers = section.get("num_hidden_layers", section.get("n_layer"))
        if prefix in ("", "text_config.") and type(layers) is int and layers < 1:
            key = "num_hidden_layers" if "num_hidden_layers" in section else "n_layer"
            _refuse(file, prefix + key, layers, "it must be positive")


@contextlib.contextmanager
def naming_the_key(fields: dict[str, Any], file: str) -> Iterator[None]:
    """Blames a key for an architecture's own failure, such as a division by zero."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError) as error:
        cause = error.__cause__ or error
        unknown = cause.args[0] if isinstance(cause, KeyError) and cause.args else None
        for prefix, section in _sections(fields):
            for key, value in section.items():
                if isinstance(value, str) and value == unknown:
                    message = f"{prefix}{key} is {value!r}, which transformers does not know"
                    raise ValueError(f"{file}: {message}") from error
        suspects = [
            f"{prefix}{key} is {value}"
            for prefix, section in _sections(fields)
            for key, value in section.items()
            if type(value) is int and _is_suspect(key, value, section)
        ]
        if not suspects:
            raise
        raise ValueError(f"{file}: {', '.join(suspects)}, and loading fails: {error}") from error


def _is_suspect(key: str, value: int, section: dict[str, Any]) -> bool:
    if key == "pad_token_id" and type(vocabulary := section.get("vocab_size")) is int:
        return 0 < vocabulary <= value
    return value < 1 and re.fullmatch(_SIZES, key) is not None


def _broken_rule(key: str, number: float, section: dict[str, Any]) -> str | None:
    if len(key) > _LONGEST_KEY:
        return None
    for pattern, limit in _LIMITS.items():
        if number > limit and re.fullmatch(pattern, key):
            return f"the limit is {limit:,}"
    if number < 0 and re.fullmatch(_HEADS, key):
        return "it must be positive"
    if re.fullmatch(r"\w*norm_eps(ilon)?", key) and not 0 <= number < math.inf:
        return "it must be finite, and not negative"
    scales_rope = key == "factor" and section.get("rope_type", section.get("type")) in _SCALED_ROPE
    if (key == "rope_theta" or scales_rope) and not 0 < number < math.inf:
        return "it must be a positive number"
    if key == "num_experts_per_tok":
        count = expert_count(section)
        # LongCat's tokens may also choose experts that compute nothing.
        if count > 1 and not 1 <= number <= count and not section.get("zero_expert_num"):
            return f"it must be from 1 to {count}, the number of experts"
    return None


def expert_count(section: dict[str, Any]) -> int:
    counts = (value for key, value in section.items() if re.fullmatch(_EXPERTS, key))
    return max((count for count in counts if type(count) is int), default=0)


def _sections(fields: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the config and the objects in it, but not its labels, whose names are anyone's."""
    pending = [("", fields)]
    for prefix, section in pending:
        yield prefix, section
        for key, value in section.items():
            if isinstance(value, dict) and key not in ("label2id", "id2label"):
                pending.append((f"{prefix}{key}.", value))


def _refuse(file: str, key: str, value: object, rule: str) -> NoReturn:
    raise ValueError(f"{file}: {key} is {value}; {rule}")
