"""A producer's settings, read without regard to letter case or to unknown keys."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import regex

MAX_PATTERNS = 4096
MAX_PATTERN_LENGTH = 4096
MAX_REPEATS = 256
MATCH_SECONDS = 1.0
WAY_OUT = "Load another export of the model, or quantize its dense original with format="

Value = TypeVar("Value")


class Settings:
    """A JSON object from `file`. A key whose value is null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], file: str, prefix: str = "") -> None:
        self.fields, self.file, self.prefix = fields, file, prefix
        self._folded = {key.lower(): value for key, value in fields.items() if value is not None}

    def get(self, *keys: str) -> Any:
        """Returns the value of the first of these spellings that is present."""
        return next((self._folded[key] for key in keys if key in self._folded), None)

    def word(self, key: str, default: str = "") -> str:
        """Returns any value as text in lower case, to compare it with the known ones."""
        return str(self.get(key) or default).lower()

    def refuse(self, key: str, allowed: str) -> NoReturn:
        value = self.get(key.lower())
        text = "missing" if value is None else f"{json.dumps(value):.200}"
        raise ValueError(f"{self.file}: {self.prefix}{key} is {text}; {allowed}")

    def lacks(self, key: str, implemented: str, way_out: str = WAY_OUT) -> NoReturn:
        """Refuses a value that is valid, but that packmul does not implement."""
        self.refuse(key, f"{implemented}. {way_out}")

    def integer(self, *keys: str, default: int | None = None) -> int:
        value = default if self.get(*keys) is None else self.get(*keys)
        if type(value) is not int:
            self.refuse(self._spelling(keys), "it must be a whole number")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = default if self.get(key) is None else self.get(key)
        if not isinstance(value, bool):
            self.refuse(key, "it must be true or false")
        return value

    def choice(
        self,
        *keys: str,
        among: Iterable[Value],
        default: Value | None = None,
        way_out: str = WAY_OUT,
    ) -> Value:
        """Returns one of the values that packmul implements, in lower case if it is a word."""
        value, allowed = self.get(*keys), list(among)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        for option in allowed:
            if type(option) is type(value) and option == value:
                return option
        implemented = f"packmul implements {', '.join(map(str, allowed))}"
        self.lacks(self._spelling(keys), implemented, way_out)

    def items(self, key: str) -> list[Any]:
        values = self.get(key) or []
        if not isinstance(values, list):
            self.refuse(key, "it must be a list")
        return values

    def names(self, key: str) -> list[str]:
        value = self.get(key) or []
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            self.refuse(key, "it must be a list of names")
        return value

    def block(self, key: str) -> tuple[int, int]:
        """Rows and columns."""
        value = self.get(key)
        if isinstance(value, str) and regex.fullmatch(r"[0-9]{1,9}[xX][0-9]{1,9}", value):
            value = [int(size) for size in value.lower().split("x")]
        sizes = value if isinstance(value, list) else []
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            self.refuse(key, "it must be two positive whole numbers")
        return sizes[0], sizes[1]

    def section(self, key: str) -> "Settings":
        return self._child(key, self.get(key))

    def sections(self) -> dict[str, "Settings"]:
        """Returns every value, as settings of its own, under its key as it is written."""
        return {key: self._child(key, value) for key, value in self.fields.items()}

    def each(self, key: str) -> list["Settings"]:
        """Returns the objects of a list."""
        values = self.items(key)
        if not all(isinstance(value, dict) for value in values):
            self.refuse(key, "it must be a list of JSON objects")
        return [self._child(f"{key}[{index}]", value) for index, value in enumerate(values)]

    def steps(self, key: str) -> list["Settings"]:
        """Returns the objects of a list, or the one object that stands in its place."""
        return self.each(key) if isinstance(self.get(key), list) else [self.section(key)]

    def over(self, base: "Settings") -> "Settings":
        """Returns these settings, with those of `base` for what they leave out."""
        return Settings(base._folded | self._folded, self.file, self.prefix)

    def _child(self, key: str, value: object) -> "Settings":
        if not isinstance(value, dict | None):
            self.refuse(key, "it must be a JSON object")
        return Settings(value or {}, self.file, f"{self.prefix}{key}.")

    def _spelling(self, keys: tuple[str, ...]) -> str:
        return next((key for key in keys if key in self._folded), keys[0])


class Patterns:
    """A config's regular expressions, by their keys. Anchored ones match only at a name's start."""

    def __init__(self, texts: Mapping[str, str], file: str, *, anchored: bool = True) -> None:
        if len(texts) > MAX_PATTERNS:
            raise ValueError(f"{file} has {len(texts):,} patterns; the limit is {MAX_PATTERNS:,}")
        self._file, self._anchored, self._patterns = file, anchored, {}
        for key, text in texts.items():
            if len(text) > MAX_PATTERN_LENGTH:
                raise ValueError(
                    f"{file} has a pattern of {len(text):,} characters; "
                    f"the limit is {MAX_PATTERN_LENGTH:,}"
                )
            # The compiler unrolls counted repeats, and no time limit covers that.
            counts = regex.findall(r"\{0*([1-9][0-9]*)[,}]", text)
            if math.prod(map(int, counts)) > MAX_REPEATS:
                raise ValueError(f"{file} has the pattern {text!r}, which repeats too often")
            try:
                self._patterns[key] = regex.compile(text)
            except (regex.error, RecursionError) as error:
                raise ValueError(f"{file} has the invalid pattern {text!r}: {error}") from None

    def first_match(self, name: str) -> str | None:
        for key, pattern in self._patterns.items():
            find = pattern.match if self._anchored else pattern.search
            try:
                # Unlike `re`, this can give up on a pattern that backtracks without end.
                if find(name, timeout=MATCH_SECONDS):
                    return key
            except TimeoutError:
                raise ValueError(
                    f"{self._file} has the pattern {pattern.pattern!r}, which takes more than "
                    f"{MATCH_SECONDS:g} s to match {name}"
                ) from None
        return None
