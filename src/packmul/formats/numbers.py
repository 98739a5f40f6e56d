"""The number types that a code can stand for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """Unsigned codes of `bits` bits, whose unscaled value is `code - zero`."""

    name: str
    bits: int
    usual_group_size: int | None

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def default_zero(self) -> int:
        return 1 << (self.bits - 1)


FORMATS = {format.name: format for format in (Format("int4", 4, 128), Format("int8", 8, 128))}


def get_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; it must be one of {', '.join(FORMATS)}")
    return FORMATS[name]
