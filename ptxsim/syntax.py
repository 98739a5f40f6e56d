"""PTX text -> the declarations and statements of one entry. Nothing here knows an opcode."""

import re
from dataclasses import dataclass, field
from itertools import count
from pathlib import PurePath

from ptxsim.faults import Unsupported

# The chain of braces around a statement. Inline assembly reuses names in nested scopes.
Scope = tuple[int, ...]

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)\{")
_ITEM = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s(?P<loc>[^\n]*)|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(!?[\w%$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")
_VARIABLE = re.compile(
    r"\.(?P<space>param|shared|local|global|const)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.[a-z]+(?P<bits>\d+)\s+(?:\.ptr\s*(?:\.\w+\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)"
    r"\s*(?:\[(?P<count>\d*)\])?\s*(?:=\s*\{?(?P<values>[^};]*)\}?)?"
)


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    alignment: int
    nbytes: int  # 0 for the dynamic shared array
    initial: bytes


@dataclass(frozen=True)
class Statement:
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope
    source: str

    def __str__(self) -> str:
        return f"{self.opcode} at {self.source}"


@dataclass
class Entry:
    name: str
    target: str  # such as sm_80, sm_90a or sm_100f
    architecture: int
    directives: dict[str, tuple[int, ...]]
    variables: list[Variable]
    statements: list[Statement] = field(default_factory=list)
    # Widths in bits. `.reg .b32 %r<9>` is entered once, as "%r<>".
    registers: dict[tuple[Scope, str], int] = field(default_factory=dict)
    labels: dict[tuple[Scope, str], int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)


def split_operands(text: str) -> list[str]:
    return _OPERAND.findall("".join(text.split()))


def integer(text: str) -> int:
    """An integer literal, or the bits of a hexadecimal floating one."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    try:
        return int(text.removesuffix("U"), 0)
    except ValueError:
        raise Unsupported(f"unknown operand {text}") from None


def read_entry(ptx: str, name: str | None) -> Entry:
    ptx = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), ptx)
    headers = {match[1]: match for match in _ENTRY.finditer(ptx)}
    if name is None and len(headers) == 1:
        (name,) = headers
    if name is None or name not in headers:
        raise ValueError(f"name={name!r}: the entries of this PTX are {sorted(headers)}")
    target = re.search(r"\.target\s+(sm_(\d+)[af]?)", ptx)
    if target is None:
        raise ValueError("the PTX has no .target")

    header = headers[name]
    directives = {
        key: tuple(int(number) for number in re.findall(r"\d+", numbers))
        for key, numbers in re.findall(r"\.(\w+)([\d\s,]*)", header[3])
    }
    declarations = [text for text in (header[2] or "").split(",") if text.strip()]
    # Compilers indent what belongs to a function, and nothing that belongs to the module.
    declarations += re.findall(
        r"^(?:\.(?:extern|visible|weak)\s+)*(\.(?:shared|global|const)\s[^;]*);", ptx, re.MULTILINE
    )
    variables = [_variable(text) for text in declarations]
    entry = Entry(name, target[1], int(target[2]), directives, variables)
    _read_body(ptx, header.end(), entry)
    return entry


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    if match is None:
        raise Unsupported(f"unknown declaration: {text.strip()}")
    size = int(match["bits"]) // 8
    initial = b"".join(
        (integer(value) % 256**size).to_bytes(size, "little")
        for value in split_operands(match["values"] or "")
    )
    length = 1 if match["count"] is None else int(match["count"] or 0)
    alignment = int(match["align"] or size)
    return Variable(match["space"], match["name"], alignment, size * length, initial)


class _SourceLines:
    """Follows .loc directives, giving "inner.cuh:3 <- outer.cu:40" for inlined code."""

    def __init__(self, ptx: str) -> None:
        paths = re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)
        self._files = {number: PurePath(path).name for number, path in paths}
        self._chains: dict[tuple[str, ...], str] = {}

    def follow(self, directive: str) -> str:
        here, *callers = re.findall(r"(?:^|inlined_at)\s*(\d+)\s+(\d+)\s+(\d+)", directive)
        # A directive names one caller only; that caller's own directive came earlier.
        outer = [self._chains.get(caller) or self._name(caller) for caller in callers]
        self._chains[here] = " <- ".join([self._name(here), *outer])
        return self._chains[here]

    def _name(self, location: tuple[str, ...]) -> str:
        return f"{self._files.get(location[0], '?')}:{location[1]}"


def _read_body(ptx: str, position: int, entry: Entry) -> None:
    lines = _SourceLines(ptx)
    scope_ids = count(1)
    scope: Scope = (0,)
    source = label = ""
    ptx_line = ptx.count("\n", 0, position) + 1
    while scope:
        item = _ITEM.match(ptx, position)
        if item is None:
            raise Unsupported(f"the body of {entry.name} does not end")
        position = item.end()
        ptx_line += item[0].count("\n")
        text = item["text"]
        if item["brace"]:
            scope = (*scope, next(scope_ids)) if item["brace"] == "{" else scope[:-1]
        elif item["loc"]:
            source = lines.follow(item["loc"])
        elif item["label"]:
            label = item["label"]
            entry.labels[scope, label] = len(entry.statements)
        elif not text or text.startswith(".pragma"):
            continue
        elif text.startswith(".branchtargets"):
            entry.jump_tables[label] = split_operands(text.removeprefix(".branchtargets"))
        elif match := re.match(r"\.reg\s*\.(?:pred|[a-z]+(\d+)(x2)?)\s+(.*)", text, re.DOTALL):
            bits = int(match[1] or 1) * (2 if match[2] else 1)
            for register in split_operands(match[3]):
                entry.registers[scope, re.sub(r"<\d+>", "<>", register)] = bits
        elif text.startswith("."):
            entry.variables.append(_variable(text))
        elif match := _INSTRUCTION.fullmatch(text):
            where = f"{source} (PTX line {ptx_line})" if source else f"PTX line {ptx_line}"
            operands = split_operands(match[3])
            entry.statements.append(Statement(match[1], match[2], operands, scope, where))
        else:
            raise Unsupported(f"cannot read PTX line {ptx_line}: {text}")
