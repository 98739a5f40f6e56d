"""Small kernels whose output on a real GPU is recorded, so that ptxsim can be held to it."""

from . import copies, matrices, scalars, warps
from .probe import Probe

_ALL = [probe for family in (scalars, warps, matrices, copies) for probe in family.probes()]
PROBES: dict[str, Probe] = {probe.name: probe for probe in _ALL}
assert len(PROBES) == len(_ALL), "two probes have one name"
