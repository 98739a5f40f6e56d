"""What a probe is, and the PTX and data that all of them share."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

UNWRITTEN = 0xA5  # what the output holds before a launch

_KERNEL = """
.version 8.7
.target sm_90a
.address_size 64
.visible .entry probe(.param .u64 input, .param .u64 output, .param .align 64 .b8 map[128])
CLUSTER
{
  .shared .align 1024 .b8 tile[32768];
  .shared .align 8 .b64 barrier;
  .reg .pred %p<8>, %first;
  .reg .b16 %h<8>;
  .reg .b32 %r<96>, %t, %tile, %barrier;
  .reg .b64 %d<8>, %in, %out, %map;
  ld.param.u64 %in, [input];
  ld.param.u64 %out, [output];
  mov.u64 %map, map;
  cvta.param.u64 %map, %map;
  mov.u32 %t, %tid.x;
  mov.u32 %tile, tile;
  mov.u32 %barrier, barrier;
  setp.eq.u32 %first, %t, 0;
  BODY
  ret;
}
"""


def kernel_around(body: str, blocks: int = 1, target: str = "sm_90a") -> str:
    cluster = f".reqnctapercluster {blocks}, 1, 1" if blocks > 1 else ""
    return _KERNEL.replace("sm_90a", target).replace("CLUSTER", cluster).replace("BODY", body)


class Tolerance(NamedTuple):
    """For results that the hardware only approximates. All others must agree in every bit."""

    element: str  # f32, f16 or bf16
    relative: float
    absolute: float = 0.0


class Tensor(NamedTuple):
    """What the parameter `map` describes. Dimensions are innermost first."""

    buffer: str  # "input" or "output"
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0


@dataclass(frozen=True)
class Probe:
    name: str
    body: str
    input: bytes
    output_bytes: int
    threads: int = 32
    blocks: int = 1  # all in one cluster
    tensor: Tensor | None = None
    tolerance: Tolerance | None = None

    @property
    def ptx(self) -> str:
        return kernel_around(self.body, self.blocks)

    @property
    def key(self) -> str:
        """Names its recording, so that a probe which has changed finds none."""
        launch = self.output_bytes, self.threads, self.blocks, tuple(self.tensor or ())
        digest = hashlib.sha256(repr((self.ptx.split(), launch)).encode() + self.input)
        return digest.hexdigest()[:12]


def noise(seed: str, count: int, dtype: str = "u1") -> np.ndarray:
    """Random bits that, unlike those of NumPy's generators, no release can change."""
    data = hashlib.shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).copy()


def vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def load_words(first: int, count: int, offset: int = 0) -> str:
    """Each thread reads its own `count` words of the input into %r<first> and those after it."""
    loads = (f"ld.global.b32 %r{first + i}, [%d7+{offset + 4 * i}];" for i in range(count))
    return "\n".join([f"mad.wide.u32 %d7, %t, {4 * count}, %in;", *loads, ""])


def store_words(first: int, count: int) -> str:
    stores = (f"st.global.b32 [%d7+{4 * i}], %r{first + i};" for i in range(count))
    return "\n".join([f"mad.wide.u32 %d7, %t, {4 * count}, %out;", *stores, ""])


def _each_word(nbytes: int, pointer: str, action: str) -> str:
    return f"""{{
      .reg .b32 at, word, shared, stride; .reg .b64 global; .reg .pred more;
      shl.b32 at, %t, 2;
      mov.u32 stride, %ntid.x;
    next:
      mad.wide.u32 global, at, 1, {pointer};
      add.u32 shared, %tile, at;
      {action}
      mad.lo.u32 at, stride, 4, at;
      setp.lt.u32 more, at, {nbytes};
      @more bra next;
    }}
    """


def fill_tile(nbytes: int, value: int | None = None) -> str:
    """Fills `tile` with the input or a value, and shows it to all threads and to both proxies."""
    fetch = "ld.global.b32 word, [global];" if value is None else f"mov.b32 word, {value};"
    copy = _each_word(nbytes, "%in", f"{fetch} st.shared.b32 [shared], word;")
    return copy + "fence.proxy.async; bar.sync 0;\n"


def dump_tile(nbytes: int) -> str:
    action = "ld.shared.b32 word, [shared]; st.global.b32 [global], word;"
    return "bar.sync 0;" + _each_word(nbytes, "%out", action)
