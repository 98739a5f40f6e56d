"""Probes of the asynchronous copies, of mbarriers and of distributed shared memory."""

from collections.abc import Iterator

import numpy as np

from .probe import Probe, Tensor, dump_tile, fill_tile, load_words, store_words, vector

_BYTES = 2048
_DATA = np.arange(1, 1 + 2 * _BYTES, dtype="u2").tobytes()  # a value tells where it came from
_TO_SHARED = "shared::cluster.global.mbarrier::complete_tx::bytes"
_CLUSTER_SYNC = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;\n"
_WAIT = """{
  .reg .pred done;
again:
  mbarrier.try_wait.parity.shared.b64 done, [%barrier], 0;
  @!done bra again;
}
"""
_STORE_WAIT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"


def _open(arrivals: int) -> str:
    return f"@%first mbarrier.init.shared.b64 [%barrier], {arrivals};" + fill_tile(_BYTES, -2)


def _expect(nbytes: int) -> str:
    return f"@%first mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], {nbytes};"


def _loading(name: str, body: str, arrivals: int = 1, tensor: Tensor | None = None) -> Probe:
    return Probe(name, _open(arrivals) + body + dump_tile(_BYTES), _DATA, _BYTES, tensor=tensor)


def _lane_copies() -> Iterator[Probe]:
    addresses = "mad.lo.u32 %r0, %t, 32, %tile; mad.wide.u32 %d0, %t, 48, %in;"
    wait = "cp.async.commit_group; cp.async.wait_group 0;"
    for cache, width in (("ca", 4), ("ca", 8), ("ca", 16), ("cg", 16)):
        copy = f"{addresses} cp.async.{cache}.shared.global [%r0], [%d0], {width}"
        yield _loading(f"cp.async.{cache}.{width}", f"{copy}; {wait}")
        body = f"rem.u32 %r1, %t, {width + 1}; {copy}, %r1; {wait}"
        yield _loading(f"cp.async.{cache}.{width}.short", body)
    yield _loading("cp.async.ignored", f"setp.lt.u32 %p0, %t, 9; {copy}, %p0; cp.async.wait_all;")
    arrive = "cp.async.mbarrier.arrive{}.shared.b64 [%barrier];".format
    yield _loading("cp.async.mbarrier.noinc", f"{copy}; {arrive('.noinc')} {_WAIT}", 32)
    body = f"{copy}; {arrive('')} mbarrier.arrive.shared.b64 _, [%barrier]; {_WAIT}"
    yield _loading("cp.async.mbarrier", body, 32)


def _bulk_copies() -> Iterator[Probe]:
    copy = f"@%first cp.async.bulk.{_TO_SHARED} [%tile+48], [%in+16], 400, [%barrier];"
    yield _loading("cp.async.bulk.load", _expect(400) + copy + _WAIT)
    copy = f"""
        createpolicy.fractional.L2::evict_first.b64 %d0;
        @%first cp.async.bulk.{_TO_SHARED}.L2::cache_hint [%tile], [%in], 64, [%barrier], %d0;
    """
    yield _loading("cp.async.bulk.load.cache_hint", _expect(64) + copy + _WAIT)
    copy = "@%first cp.async.bulk.global.shared::cta.bulk_group [%out+32], [%tile+16], 208;"
    yield Probe("cp.async.bulk.store", fill_tile(_BYTES) + copy + _STORE_WAIT, _DATA, 512)


def _tensor_copy(name: str, tensor: Tensor, corner: tuple[int, ...], offset: int = 0) -> Probe:
    place = "".join(f"mov.b32 %r{i}, {at};" for i, at in enumerate(corner))
    opcode, box = f"cp.async.bulk.tensor.{len(corner)}d", f"[%map, {vector(0, len(corner))}]"
    if tensor.buffer == "output":
        copy = f"@%first {opcode}.global.shared::cta.bulk_group {box}, [%tile+{offset}];"
        body = fill_tile(_BYTES) + place + copy + _STORE_WAIT
        return Probe(f"tensor.store.{name}", body, _DATA, 2 * _BYTES, tensor=tensor)
    copy = f"@%first {opcode}.{_TO_SHARED} [%tile+{offset}], {box}, [%barrier];"
    expect = _expect(int(np.prod(tensor.box)) * tensor.element_bytes)
    return _loading(f"tensor.load.{name}", place + expect + copy + _WAIT, tensor=tensor)


def _tensor_copies() -> Iterator[Probe]:
    for buffer in ("input", "output"):
        for swizzle in (0, 32, 64, 128):
            tensor = Tensor(buffer, 2, (88, 20), (192,), (swizzle // 2 or 24, 12), swizzle)
            yield _tensor_copy(f"swizzle{swizzle}", tensor, (8, 3))
        yield _tensor_copy("past_the_edge", tensor, (64, 15))
        yield _tensor_copy("odd_width", tensor._replace(shape=(83, 20)), (64, 0))
        yield _tensor_copy("outside", tensor, (128, 40))
        yield _tensor_copy("inside_a_swizzle", tensor, (0, 0), offset=384)
        yield _tensor_copy("1d", Tensor(buffer, 4, (100,), (), (64,)), (48,))
        yield _tensor_copy("3d", Tensor(buffer, 1, (48, 6, 5), (64, 512), (32, 4, 3)), (16, 3, 1))
    yield _tensor_copy("before_the_edge", tensor._replace(buffer="input"), (-16, -3))


def _phases() -> Probe:
    """Both parities are tested after each of a series of arrivals and byte counts."""
    events = [
        "",
        "mbarrier.arrive.shared.b64 _, [%barrier];",
        "mbarrier.arrive.shared.b64 _, [%barrier];",
        "mbarrier.arrive.shared.b64 _, [%barrier], 2;",
        "mbarrier.expect_tx.shared.b64 [%barrier], 16;",
        "mbarrier.arrive.shared.b64 _, [%barrier], 2;",
    ]
    body = "mbarrier.init.shared.b64 [%barrier], 2;"
    for index, event in enumerate(events):
        body += event
        for parity in (0, 1):
            body += f"mbarrier.test_wait.parity.shared.b64 %p0, [%barrier], {parity};"
            body += f"selp.b32 %r{2 * index + parity}, 1, 0, %p0;"
    return Probe("mbarrier.phases", body + store_words(0, 2 * len(events)), _DATA, 48, threads=1)


def _in_a_cluster(name: str, body: str) -> Probe:
    """Two blocks with outputs of their own. %r8 is the block's rank and %r9 the other's."""
    start = f"""
        mov.u32 %r8, %cluster_ctarank;
        xor.b32 %r9, %r8, 1;
        mad.wide.u32 %out, %r8, {_BYTES}, %out;
        mad.wide.u32 %in, %r8, {_BYTES}, %in;
    """
    return Probe(name, start + body + _CLUSTER_SYNC, _DATA, 2 * _BYTES, blocks=2)


def _clusters() -> Iterator[Probe]:
    theirs = "mad.lo.u32 %r10, %t, 16, %tile; mapa.shared::cluster.u32 %r10, %r10, %r9;"
    opened, words = _open(1) + _CLUSTER_SYNC, vector(0, 4)
    body = (
        f"{fill_tile(_BYTES)} {_CLUSTER_SYNC} {theirs} ld.shared::cluster.v4.b32 {words}, [%r10];"
    )
    yield _in_a_cluster("ld.shared::cluster", body + store_words(0, 4))
    body = f"{opened} {theirs} {load_words(0, 4)} st.shared::cluster.v4.b32 [%r10], {words};"
    yield _in_a_cluster("st.shared::cluster", body + _CLUSTER_SYNC + dump_tile(_BYTES))
    body = f"""
        {opened} {theirs} {load_words(0, 4)} {_expect(512)}
        mapa.shared::cluster.u32 %r11, %barrier, %r9;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%r10], {words}, [%r11];
    """
    yield _in_a_cluster("st.async", body + _WAIT + dump_tile(_BYTES))
    body = f"""
        {opened} {_expect(512)}
        mad.lo.u32 %r0, %r8, 1024, %tile;
        mov.b16 %h0, 3;
        @%first cp.async.bulk.{_TO_SHARED}.multicast::cluster [%r0], [%in], 256, [%barrier], %h0;
    """
    yield _in_a_cluster("cp.async.bulk.multicast", body + _WAIT + dump_tile(_BYTES))


def probes() -> Iterator[Probe]:
    for family in (_lane_copies, _bulk_copies, _tensor_copies, _clusters):
        yield from family()
    yield _phases()
