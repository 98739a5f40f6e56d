"""Refuses a config whose counts are absurd, and finds the key at fault in an impossible one."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from packmul.checkpoints import limits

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
    """Each architecture fails in its own way, such as by dividing by zero, and names no key."""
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
