"""Where tests run: on the CPU path, in ptxsim, or on a GPU."""

import contextlib
import gc
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pytest
import torch

from benchmarks.sm80 import as_sm80
from packmul import runtime
from packmul.hardware import Hardware
from tests.simulated import SimulatedGpu, card, favouring_tcgen05, simulating

_KERNEL_TARGETS = [
    pytest.param("sim-sm80", marks=pytest.mark.sim),
    pytest.param("sim-sm90", marks=pytest.mark.sim),
    pytest.param("sim-sm100", marks=pytest.mark.sim),
    pytest.param("sim-sm120", marks=pytest.mark.sim),
    pytest.param("gpu", marks=pytest.mark.gpu),
    pytest.param("gpu-sm80", marks=pytest.mark.gpu),
]
_BLACKWELL = re.compile("sim-sm1[02]0")
_LEFT_OUT = pytest.StashKey[int]()
_MARKER_OF_FIXTURE = {"cuda": "gpu", "simulate": "sim"}


@dataclass(frozen=True)
class Target:
    device: torch.device
    gpu: runtime.Gpu | None = None

    @property
    def hardware(self) -> Hardware | None:
        return None if self.gpu is None else self.gpu.hardware

    @property
    def simulated(self) -> bool:
        return isinstance(self.gpu, SimulatedGpu)

    def allow_unfenced_weights(self) -> None:
        """For a test that copies packed storage behind packmul's back, as `opcheck` does."""
        if isinstance(self.gpu, SimulatedGpu):
            self.gpu.overlaps_launches = False


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sim-seed", type=int, default=0, help="picks ptxsim's order of warps")
    parser.addoption(
        "--sim-blackwell",
        action="store_true",
        help="runs every shared test on sm100 and sm120, and not just a sample",
    )


def pytest_configure(config: pytest.Config) -> None:
    # Workers and later runs share the kernels, which are keyed by their whole source.
    os.environ["PACKMUL_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "packmul")
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("sim_blackwell"):
        left_out = _outside_the_blackwell_sample(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
        config.stash[_LEFT_OUT] = getattr(config, "workeroutput", {})["left_out"] = len(left_out)
    for item in items:
        for fixture in _MARKER_OF_FIXTURE.keys() & getattr(item, "fixturenames", ()):
            item.add_marker(_MARKER_OF_FIXTURE[fixture])
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def _outside_the_blackwell_sample(items: list[pytest.Item]) -> set[pytest.Item]:
    """Every case on sm100 and sm120 would take too long, so a test keeps one on each of them.

    A hash of its name picks the case, which therefore stays the same as other tests come and go.
    """
    cases = defaultdict(list)
    for item in items:
        if target := _BLACKWELL.search(item.name):
            cases[item.nodeid.partition("[")[0], target[0]].append(item)
    return {
        item
        for each in cases.values()
        for item in sorted(each, key=lambda item: hashlib.sha256(item.name.encode()).digest())[1:]
    }


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node) -> None:
    """Under pytest-xdist only the workers collect, and what they deselect goes unreported."""
    node.config.stash[_LEFT_OUT] = getattr(node, "workeroutput", {}).get("left_out", 0)


def pytest_terminal_summary(terminalreporter, config: pytest.Config) -> None:
    if count := config.stash.get(_LEFT_OUT, 0):
        terminalreporter.write_line(
            f"{count} cases on sm100 and sm120 were deselected, and a sample was kept. "
            "To run them all: pytest --sim-blackwell -k sim-sm1"
        )


def pytest_collection_finish() -> None:
    # ptxsim makes many small objects. By default, collecting them takes 45% of decoding a kernel.
    # A full collection walks every kernel that is kept, though they hold no cycles. So it is rare.
    gc.freeze()
    gc.set_threshold(20_000, 10, 100)


@pytest.fixture(params=["cpu", *_KERNEL_TARGETS])
def target(request: pytest.FixtureRequest) -> Iterator[Target]:
    """Every place where `linear` runs."""
    yield from _open(request.param, request.config)


@pytest.fixture(params=_KERNEL_TARGETS)
def kernel_target(request: pytest.FixtureRequest) -> Iterator[Target]:
    """Every place where the GPU kernels run."""
    yield from _open(request.param, request.config)


@pytest.fixture
def cuda() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def sim_seed(pytestconfig: pytest.Config) -> int:
    return pytestconfig.getoption("sim_seed")


@pytest.fixture
def simulate(sim_seed: int) -> Iterator[Callable[..., Target]]:
    """`simulate("sm_90", sms=2)` or `simulate(hardware)` turns the CPU into that GPU until the
    test ends, or until the next call."""
    with contextlib.ExitStack() as stack:

        def start(hardware: Hardware | str, sms: int | None = None) -> Target:
            stack.close()
            chosen = card(hardware, sms) if isinstance(hardware, str) else hardware
            gpu = stack.enter_context(simulating(chosen, sim_seed))
            return Target(torch.device("cpu"), gpu)

        yield start


def _open(name: str, config: pytest.Config) -> Iterator[Target]:
    if name == "cpu":
        yield Target(torch.device("cpu"))
    elif name.startswith("sim-sm"):
        hardware = card(name.replace("sim-sm", "sm_"))
        hardware = favouring_tcgen05(hardware) if name == "sim-sm100" else hardware
        with simulating(hardware, config.getoption("sim_seed")) as gpu:
            yield Target(torch.device("cpu"), gpu)
    else:
        device = torch.device("cuda", torch.cuda.current_device())
        with as_sm80(device) if name == "gpu-sm80" else contextlib.nullcontext():
            yield Target(device, runtime.gpu_for(device))


@pytest.fixture
def restoring_transformers(monkeypatch):
    """Undoes `pm.patch_transformers` after the test."""
    from transformers import PreTrainedConfig, PreTrainedModel

    from packmul import patch_transformers

    for owner, name in [
        (PreTrainedModel, "from_pretrained"),
        (PreTrainedConfig, "get_config_dict"),
    ]:
        monkeypatch.setattr(owner, name, vars(owner)[name])
    yield
    patch_transformers.cache_clear()
