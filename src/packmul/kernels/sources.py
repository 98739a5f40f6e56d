"""The CUDA headers of this package, and the generated lines that set their parameters."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

from packmul.runtime import Program


@functools.cache
def headers() -> tuple[tuple[str, str], ...]:
    """Returns the name and the text of every header. Names are relative to this folder."""
    root = Path(__file__).parent
    files = sorted(root.rglob("*.cuh"))
    return tuple((file.relative_to(root).as_posix(), file.read_text("utf-8")) for file in files)


def definitions(parameters: Mapping[str, int | bool | str]) -> str:
    """Returns C++ that defines each name: a `MACRO`, a `kConstant` or a `Type`, by its spelling."""
    lines = []
    for name, value in parameters.items():
        text = value if isinstance(value, str) else str(value).lower()
        if name.isupper():
            lines.append(f"#define {name} {text}".rstrip())
        elif name.startswith("k"):
            lines.append(f"constexpr {type(value).__name__} {name} = {text};")
        else:
            lines.append(f"using {name} = {text};")
    return "".join(f"{line}\n" for line in lines)


def whole_source(program: Program) -> str:
    """Returns the generated source, and then each header that it names, directly or not."""
    unused, texts = dict(program.headers), [program.source]
    for text in texts:  # which grows
        for name in re.findall(r'#include "(.+)"', text):
            if name in unused:
                texts.append(f"// ---- {name} ----\n{unused.pop(name)}")
    return "\n".join(texts)
