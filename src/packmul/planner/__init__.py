"""Chooses the kernel for a call, without timing anything."""

from packmul.planner.candidates import Candidate
from packmul.planner.choose import Plan, favourite, plan, ranking
from packmul.planner.estimate import estimate, limit
from packmul.planner.request import Request, bucket

__all__ = [
    "Candidate",
    "Plan",
    "Request",
    "bucket",
    "estimate",
    "favourite",
    "limit",
    "plan",
    "ranking",
]
