"""Probes of what the threads of a warp or a block do together, and of plain loads and stores."""

from collections.abc import Iterator
from itertools import product

from .probe import Probe, load_words, noise, store_words


def _on_words(name: str, body: str, results: int = 1, threads: int = 32) -> Probe:
    """`body` takes random words in %r1 and %r2, and leaves its results from %r8 on."""
    text = load_words(1, 2) + body + store_words(8, results)
    return Probe(name, text, noise(name, 8 * threads).tobytes(), 4 * results * threads, threads)


def _exchanges() -> Iterator[Probe]:
    for mode, width in product(("up", "down", "bfly", "idx"), (32, 8)):
        control = 32 - width << 8 | (0 if mode == "up" else 31)
        body = f"shfl.sync.{mode}.b32 %r8|%p0, %r1, %r2, {control}, -1; selp.b32 %r9, 1, 0, %p0;"
        yield _on_words(f"shfl.{mode}.width{width}", body, 2)
    for mode in ("all", "any", "uni"):
        body = "".join(
            f"setp.lt.u32 %p0, %t, {ayes}; vote.sync.{mode}.pred %p1, %p0, -1;"
            f"selp.b32 %r{8 + i}, 1, 0, %p1;"
            for i, ayes in enumerate((0, 5, 32))
        )
        yield _on_words(f"vote.{mode}", body, 3)
    yield _on_words("vote.ballot", "setp.lt.s32 %p0, %r1, 0; vote.sync.ballot.b32 %r8, !%p0, -1;")
    for form in ("add.u32", "add.s32", "min.s32", "max.s32", "max.u32", "xor.b32"):
        yield _on_words(f"redux.{form}", f"redux.sync.{form} %r8, %r1, -1;")
    yield _on_words("match.any", "and.b32 %r1, %r1, 7; match.any.sync.b32 %r8, %r1, -1;")
    yield _on_words("elect", "elect.sync _|%p0, -1; selp.b32 %r8, 1, 0, %p0;")
    yield _on_words("movmatrix", "movmatrix.sync.aligned.m8n8.trans.b16 %r8, %r1;")
    body = "setp.lt.s32 %p0, %r1, 0; bar.red.popc.u32 %r8, 0, %p0;"
    yield _on_words("bar.red.popc", body, threads=96)


def _accesses() -> Iterator[Probe]:
    for kind in ("s8", "u8", "s16", "u16"):
        body = f"mad.wide.u32 %d0, %t, 2, %in; ld.global.nc.{kind} %r8, [%d0];"
        yield _on_words(f"ld.{kind}", body)
    for form, family, nbytes in (
        ("v4.u8", "h", 4),
        ("v2.b16", "h", 4),
        ("v4.b16", "h", 8),
        ("v4.f32", "r", 16),
        ("v2.b64", "d", 16),
    ):
        registers = [f"%{family}{i}" for i in range(int(form[1]))]
        body = f"""
            mad.wide.u32 %d6, %t, {nbytes}, %in;
            mad.wide.u32 %d7, %t, {nbytes}, %out;
            ld.global.nc.{form} {{{", ".join(registers)}}}, [%d6];
            st.global.{form} [%d7], {{{", ".join(registers[::-1])}}};
        """
        yield Probe(f"ld.st.{form}", body, noise(form, 32 * nbytes).tobytes(), 32 * nbytes)
    for form in ("add.u32", "min.s32", "max.u32", "inc.u32", "dec.u32", "exch.b32", "cas.b32"):
        operands = "%r1, %r2" if form == "cas.b32" else "%r2"
        body = f"""
            mad.lo.u32 %r3, %t, 4, %tile;
            st.shared.b32 [%r3], %r1;
            atom.shared.{form} %r8, [%r3], {operands};
            ld.shared.b32 %r9, [%r3];
        """
        yield _on_words(f"atom.{form}", body, 2)


def probes() -> Iterator[Probe]:
    yield from _exchanges()
    yield from _accesses()
