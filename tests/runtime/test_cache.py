"""The compiler and its disk cache."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from packmul.runtime import Program, build, cache, compiler

SOURCE = '#include "value.cuh"\nextern "C" __global__ void store(int* p) { *p = kValue; }'
PROGRAM = Program("store", SOURCE, (("value.cuh", "constexpr int kValue = 12345;"),))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKMUL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def compiles():
    with mock.patch.object(compiler, "_compile", wraps=compiler._compile) as spy:
        yield spy


def test_a_second_build_comes_from_the_disk(compiles):
    first = build(PROGRAM, (8, 0))
    assert "12345" in first.ptx
    assert first.cubin.startswith(b"\x7fELF")
    assert build(PROGRAM, (8, 0)) == first
    assert compiles.call_count == 1


def test_the_key_covers_source_headers_target_and_compiler(folder):
    build(PROGRAM, (8, 0))
    build(PROGRAM, (9, 0))
    build(Program("store", SOURCE + "\n", PROGRAM.headers), (8, 0))
    assert (
        "777" in build(Program("store", SOURCE, (("value.cuh", "#define kValue 777"),)), (8, 0)).ptx
    )
    newer = compiler.find_compiler()._replace(version=(13, 99))
    with mock.patch.object(compiler, "find_compiler", return_value=newer):
        build(PROGRAM, (8, 0))
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"\xaa"],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    good = build(PROGRAM, (8, 0))
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build(PROGRAM, (8, 0)).ptx == build(PROGRAM, (8, 0)).ptx == good.ptx
    assert compiles.call_count == 2


def test_an_entry_under_another_name_is_refused(folder):
    cache.write("one", b"payload")
    (folder / "one").rename(folder / "two")
    assert cache.read("two") is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_failed_write_only_warns(folder, code):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(code, os.strerror(code))

    with (
        mock.patch.object(Path, "write_bytes", write_half),
        pytest.warns(UserWarning, match=f"cannot write to its kernel cache.*{os.strerror(code)}"),
    ):
        assert "12345" in build(PROGRAM, (8, 0)).ptx
    assert not list(folder.iterdir())


def test_a_file_in_place_of_the_folder_only_warns(folder):
    folder.parent.touch()
    with pytest.warns(UserWarning, match="PACKMUL_CACHE_DIR"):
        assert "12345" in build(PROGRAM, (8, 0)).ptx


def test_eight_processes_share_an_empty_cache(folder):
    script = """
import os
from packmul.runtime import Program, build

def work():
    sources = (f'extern "C" __global__ void f(int* p) {{ *p = {v}; }}' for v in (4321, 8765))
    first, second = (build(Program("f", source), (8, 0)).ptx for source in sources)
    os._exit(0 if "4321" in first and "8765" in second else 1)

children = [os.fork() or work() for _ in range(8)]
print([os.waitpid(child, 0)[1] for child in children])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == str([0] * 8)
    assert [cache.read(entry.name) is not None for entry in folder.iterdir()] == [True, True]


def test_an_error_carries_the_compilers_log():
    with pytest.raises(RuntimeError, match=r"could not compile broken(.|\n)*nonsense"):
        build(Program("broken", "nonsense;"), (8, 0))


def test_only_the_first_compile_runs_alone(monkeypatch):
    monkeypatch.setattr(compiler, "_has_compiled", threading.Event())
    for alone in (True, False):
        with compiler._alone_if_first():
            assert compiler._starting.locked() == alone


def test_threads_that_begin_together_load_nvrtc_once():
    version, together = mock.Mock(side_effect=compiler._nvrtc().nvrtcVersion), threading.Barrier(2)

    def wait_for_another():
        with contextlib.suppress(threading.BrokenBarrierError):
            together.wait(0.2)
        return version()

    compiler._load_compiler.cache_clear()
    with (
        mock.patch.object(compiler._nvrtc(), "nvrtcVersion", wait_for_another),
        ThreadPoolExecutor(2) as pool,
    ):
        first, second = pool.map(lambda _: compiler.find_compiler(), range(2))
    assert (first, version.call_count) == (second, 1)
