"""The choices that tell one kernel from another."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class Config:
    """Tuning tables store these words, so they cannot change."""

    pipeline: str
    tokens: int  # of a tile
    channels: int  # of a tile
    strips: int = 1  # m16 tiles, of 16 channels each, for each math warp
    parts: int = 1  # split-K within a CTA, between sets of math warps
    split: int = 1  # split-K across CTAs, which are a cluster unless they have a workspace
    occupancy: int = 1  # CTAs that fit an SM; at 2, the next kernel can start beside this one
    persistent: bool = False  # a CTA takes many tiles
    scale_sums: bool = False  # group scales multiply fp32 sums, not weights
    paired: bool = False  # a 2-CTA MMA: two CTAs with adjacent channels share their tokens
    via_shared: bool = False  # weights are decoded into shared memory, and not into tensor memory
    transposed: bool = False  # tokens are the MMA's operand A, and weights operand B
    workspace: bool = False  # the CTAs of a split meet in global memory, where the last adds up

    @property
    def math_warps(self) -> int:
        """The number of warps that hold a tile's sums, each those of 16 rows of operand A."""
        rows = self.tokens if self.transposed else self.channels
        return rows // (16 * self.strips) * self.parts

    @property
    def cta_group(self) -> int:
        """The number of CTAs behind one MMA."""
        return 2 if self.paired else 1

    @property
    def cluster(self) -> int:
        return self.storing_ctas * self.cta_group

    @property
    def storing_ctas(self) -> int:
        """The number of CTAs that each store some of a tile's tokens: `OwnTokens` in reduce.cuh."""
        return 1 if self.workspace else self.split

    def __str__(self) -> str:
        """Leaves out the defaults, as in `mma tokens=8 channels=32 parts=8 scale_sums`."""
        words = [self.pipeline]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if value != field.default:
                words.append(field.name if field.type is bool else f"{field.name}={value}")
        return " ".join(words)

    @classmethod
    def parse(cls, text: str) -> Self:
        kinds = {field.name: field.type for field in fields(cls)[1:]}
        pipeline, *words = text.split() or [""]
        values: dict[str, Any] = {}
        for word in words:
            name, _, number = word.partition("=")
            if kinds.get(word) is bool:
                values[name] = True
            elif kinds.get(name) is int and re.fullmatch("[1-9][0-9]{0,3}", number):
                values[name] = int(number)
            else:
                forms = (
                    name if kind is bool else f"{name}=1..9999" for name, kind in kinds.items()
                )
                raise ValueError(
                    f"config is {text!r}, in which {word!r} is none of {', '.join(forms)}"
                )
        if not {"tokens", "channels"} <= values.keys():
            raise ValueError(
                f"config is {text!r}; it must name a pipeline and a tile, "
                "as in 'mma tokens=16 channels=64'"
            )
        return cls(pipeline, **values)
