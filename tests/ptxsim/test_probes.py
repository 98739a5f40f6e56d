"""ptxsim gives what an H100 gave, instruction by instruction."""

import numpy as np
import pytest

import ptxsim
from tests.ptxsim.probes import PROBES
from tests.ptxsim.probes.probe import UNWRITTEN, Probe
from tests.ptxsim.probes.record import read_recording
from tests.ptxsim.running import run

pytestmark = pytest.mark.sim


@pytest.fixture(scope="module")
def recording():
    return read_recording()


def simulate_probe(probe: Probe) -> np.ndarray:
    buffers = {
        "input": np.frombuffer(probe.input, np.uint8).copy(),
        "output": np.full(probe.output_bytes, UNWRITTEN, np.uint8),
    }
    tensor_map = bytes(128)
    if probe.tensor:
        fields = probe.tensor._asdict()
        address = buffers[fields.pop("buffer")].ctypes.data
        tensor_map = ptxsim.encode_tensor_map(address=address, **fields)
    kernel = ptxsim.parse(probe.ptx)
    run(kernel, *buffers.values(), tensor_map, grid=probe.blocks, block=probe.threads)
    return buffers["output"]


def as_numbers(data: np.ndarray, element: str) -> np.ndarray:
    if element == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return data.view({"f16": np.float16, "f32": np.float32}[element]).astype(np.float64)


@pytest.mark.parametrize("name", PROBES)
def test_the_simulator_agrees_with_the_recording(name, recording):
    probe = PROBES[name]
    assert probe.key in recording, "the probe is new or has changed: record the probes again"
    simulated, recorded = simulate_probe(probe), recording[probe.key]
    assert (recorded != UNWRITTEN).any() or name == "tensor.store.outside"
    if probe.tolerance is None:
        np.testing.assert_array_equal(simulated, recorded)
    else:
        element, relative, absolute = probe.tolerance
        simulated, recorded = as_numbers(simulated, element), as_numbers(recorded, element)
        np.testing.assert_allclose(simulated, recorded, relative, absolute)


def test_the_recording_holds_nothing_else(recording):
    assert recording.keys() == {probe.key for probe in PROBES.values()}
