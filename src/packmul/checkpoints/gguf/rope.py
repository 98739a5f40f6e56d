"""Translates llama.cpp's settings of RoPE into transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from packmul.checkpoints.gguf.hparams import Hparams
from packmul.checkpoints.tensors import Entry

DIVISORS = "rope_freqs.weight"  # what each frequency is divided by
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"

_LLAMA3_LOW, _LLAMA3_HIGH, _LLAMA3_CONTEXT = 1.0, 4.0, 8192


def rope_parameters(
    hparams: Hparams, head_dim: int, stored: Entry | None, may_be_partial: bool = False
) -> dict[str, Any]:
    """`stored` is the tensor `DIVISORS`, if the file has one."""
    if not may_be_partial:
        hparams.require("rope.dimension_count", head_dim)
        return _scaled(hparams, head_dim, stored)
    rotated, share = _rotated(hparams, head_dim)
    return _scaled(hparams, rotated, stored) | {"partial_rotary_factor": share}


def long_rope(
    hparams: Hparams, head_dim: int, short: Entry | None, long: Entry | None, context: int
) -> dict[str, Any]:
    """Returns LongRoPE, whose divisors change once a text is longer than `context`."""
    if short is None or long is None:
        absent = SHORT_FACTORS if short is None else LONG_FACTORS
        raise ValueError(f"{hparams.file} lacks the tensor {absent}")
    hparams.require("rope.scaling.type", "none", "longrope")
    hparams.require("rope.scaling.factor", 0, 1)
    rotated, share = _rotated(hparams, head_dim)
    return {
        "rope_type": "longrope",
        "rope_theta": hparams.number("rope.freq_base", 10000),
        "partial_rotary_factor": share,
        "short_factor": _divisors(short, rotated).tolist(),
        "long_factor": _divisors(long, rotated).tolist(),
        "factor": hparams.size("context_length") / context,
        "attention_factor": hparams.number("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": context,
    }


def _rotated(hparams: Hparams, head_dim: int) -> tuple[int, float]:
    """Returns how much of a head rotates: a count, and a share that truncates to that count."""
    rotated = hparams.size("rope.dimension_count", head_dim)
    if rotated > head_dim or rotated % 2:
        hparams.refuse("rope.dimension_count", f"it must be even, and at most {head_dim}")
    share = rotated / head_dim
    return rotated, share if int(head_dim * share) == rotated else math.nextafter(share, 1)


def _scaled(hparams: Hparams, head_dim: int, stored: Entry | None) -> dict[str, Any]:
    theta = hparams.number("rope.freq_base", 10000)
    gain = hparams.number("rope.scaling.attn_factor", 1)  # on the cosines and sines
    # A factor without a type is linear.
    kind = hparams.choice("rope.scaling.type", among=["none", "linear", "yarn"], default="linear")
    factor = 1.0 if kind == "none" else _factor(hparams)
    rope: dict[str, Any] = {"rope_theta": theta}
    if kind == "yarn":
        if stored is not None:
            hparams.refuse("rope.scaling.type", f"packmul cannot combine it with {DIVISORS}")
        return rope | _yarn(hparams, factor, gain)
    if stored is None and gain == 1:
        scaling = {"rope_type": "linear", "factor": factor}
        return rope | ({"rope_type": "default"} if factor == 1 else scaling)
    divisors = factor * _divisors(stored, head_dim)
    if gain == 1 and (llama3 := _llama3(divisors, theta)):
        return rope | llama3
    # Given one list for short and long texts alike, LongRoPE expresses any divisors and any gain.
    return rope | {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": gain,
        "original_max_position_embeddings": hparams.size("context_length"),
    }


def _factor(hparams: Hparams) -> float:
    """The newer key outranks the older one, and 0 stands for no scaling."""
    for name in ("rope.scaling.factor", "rope.scale_linear"):
        if (value := hparams.get(name)) is not None:
            return 1.0 if value == 0 else hparams.number(name)
    return 1.0


def _yarn(hparams: Hparams, factor: float, gain: float) -> dict[str, Any]:
    hparams.require("rope.scaling.yarn_ext_factor", 1)
    hparams.require("rope.scaling.yarn_log_multiplier", 0)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = hparams.number("rope.scaling.yarn_attn_factor", usual)
    # The converter fills that key from transformers' `attention_factor`. Failing that, it uses an
    # `attn_factor`, which is the reciprocal of the usual one and which neither library applies.
    attention = gain * (usual if math.isclose(stated * usual, 1, rel_tol=1e-3) else stated)
    original = "rope.scaling.original_context_length"
    context = hparams.size(original if hparams.get(original) else "context_length")
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": context,
        "attention_factor": attention,
        "beta_fast": hparams.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": hparams.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": hparams.flag("rope.scaling.yarn_truncate", True),
    }


def _divisors(stored: Entry | None, head_dim: int) -> Tensor:
    if stored is None:
        return torch.ones(head_dim // 2, dtype=torch.float64, device="cpu")
    divisors = stored.check_shape([head_dim // 2], cause="the metadata").read().double()
    if not (divisors.isfinite() & (divisors > 0)).all():
        raise ValueError(f"{stored} must hold positive numbers")
    return divisors


def _llama3(divisors: Tensor, theta: float) -> dict[str, Any] | None:
    """Works Llama 3's settings back from the divisors, if they have its curve."""
    factor, pairs = float(divisors.max()), len(divisors)
    frequencies = theta ** -(torch.arange(pairs, device="cpu").double() / pairs)
    turns = _LLAMA3_CONTEXT * frequencies / math.tau
    kept = ((turns - _LLAMA3_LOW) / (_LLAMA3_HIGH - _LLAMA3_LOW)).clamp(0, 1)
    if factor < 1 or not torch.allclose(divisors, 1 / (kept + (1 - kept) / factor), 1e-4):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": _LLAMA3_LOW,
        "high_freq_factor": _LLAMA3_HIGH,
        "original_max_position_embeddings": _LLAMA3_CONTEXT,
    }
