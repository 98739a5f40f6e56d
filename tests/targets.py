"""Narrows the `target` fixtures, for a test whose code path is the same in every pipeline.

Each simulated architecture costs a test about a second for each kernel. Real GPUs all stay.
"""

import pytest


def simulated(arch, *values):
    """Returns one case, for a test whose first parameter is an indirect target."""
    return pytest.param(f"sim-{arch}", *values, marks=pytest.mark.sim)


def on_gpus(*values):
    return [pytest.param(name, *values, marks=pytest.mark.gpu) for name in ("gpu", "gpu-sm80")]


def targets(*archs):
    return pytest.mark.parametrize(
        "target", ["cpu", *map(simulated, archs), *on_gpus()], indirect=True
    )


def kernel_targets(*archs):
    return pytest.mark.parametrize(
        "kernel_target", [*map(simulated, archs), *on_gpus()], indirect=True
    )
