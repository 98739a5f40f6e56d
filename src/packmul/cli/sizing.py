"""`packmul quantize --bits`: finds the mixed recipe that loses the least at a given size."""

import math
from collections import Counter
from typing import Any

from packmul.checkpoints import Checkpoint, Source
from packmul.cli.scored import language_config, widen_on_cpu
from packmul.models.hf.loading import load
from packmul.models.quality import budget, scoring, sensitivity
from packmul.models.texts import context_of
from packmul.progress import track, working

_TOKENS = 4096


def check_options(bits: float | None, formats: object, head: str | None) -> None:
    if bits is None and head == "auto":
        raise ValueError("--head is 'auto', which needs --bits")
    if bits is not None and formats is not None:
        raise ValueError("--bits and --format are both given; --bits chooses the formats itself")
    if bits is not None and not 2 <= bits <= 16:
        raise ValueError(f"--bits is {bits}; it must be from 2 to 16, as in 4.5")


def choose_widths(
    source: Source, device: str | None, bits: float, keywords: dict[str, Any]
) -> dict[budget.Unit, int]:
    """Returns the bits of each unit's integer format.

    `keywords` are those of `load`. The head shares the bits if it is "auto" there.
    """
    checkpoint = Checkpoint(source)
    config = language_config(checkpoint)
    if checkpoint.open().is_quantized:
        raise ValueError(f"{source} is already quantized, and --bits needs a dense model")
    widths = _widths(keywords["activations"], keywords["symmetric"])
    typical = f"int{min(max(int(bits), 3), widths[-1])}"
    head = typical if keywords["head"] == "auto" else None
    is_tied = getattr(config, "tie_word_embeddings", False)
    packs_embedding = is_tied and keywords["head"] not in (None, "dense")  # so in our own format
    keywords = keywords | {"format": typical, "head": head}
    if keywords["activation_scale"] == "static":  # which only the final model is calibrated for
        keywords["activation_scale"] = "token"
    probe, dense = load(source, device, **keywords), load(source, device)
    units = budget.find_units(probe, dense, has_short_groups=packs_embedding)
    if all(unit.is_head for unit in units):
        raise ValueError(f"{source} has no layer left to quantize, so --bits has nothing to choose")
    if bits < (least := budget.mean_bits(dict.fromkeys(units, widths[0]))):
        raise ValueError(
            f"--bits is {bits:g}, but int2 with its scales takes {math.ceil(100 * least) / 100}"
        )
    widen_on_cpu(dense)
    with working("Sampling text"):
        windows = scoring.sample_windows(
            dense, _TOKENS, min(scoring.SAMPLE_WINDOW, context_of(config)), scoring.SIZING_SEED
        )
    batches = track(scoring.batched(windows, sensitivity.BATCH_TOKENS), "Measuring layers")
    return budget.allocate(units, sensitivity.weight_costs(probe, dense, batches), widths, bits)


def _widths(activations: str | None, symmetric: bool) -> range:
    """Returns the widths of the integers that an MMA with these activations holds exactly."""
    if activations == "fp8_folded":
        raise ValueError("--bits mixes integer formats, and fp8_folded activations take only int4")
    if activations not in ("auto", None, "fp8", "int8"):
        raise ValueError(f"--bits chooses integer formats, which take no {activations} activations")
    widest = 4 if activations == "fp8" else 7 if activations == "int8" and not symmetric else 8
    return range(2, widest + 1)


def as_keywords(chosen: dict[budget.Unit, int]) -> dict[str, Any]:
    """Returns the `format` of `load`, and its `head` if that was chosen too."""
    formats = {m: f"int{w}" for unit, w in chosen.items() if not unit.is_head for m in unit.modules}
    # A name also matches the longer ones that end in it, so those come first.
    recipe = {name: formats[name] for name in sorted(formats, key=len, reverse=True)}
    heads = [width for unit, width in chosen.items() if unit.is_head]
    return {"format": recipe} | ({"head": f"int{min(heads)}"} if heads else {})


def summary(chosen: dict[budget.Unit, int]) -> str:
    counts: Counter[int] = Counter()
    for unit, width in chosen.items():
        counts[width] += 0 if unit.is_head else len(unit.modules)
    parts = [f"int{width} for {count}" for width, count in sorted((+counts).items())]
    head = "".join(f", and int{w} for the head" for unit, w in chosen.items() if unit.is_head)
    return f"Chose {', '.join(parts)} of {counts.total()} layers{head}"
