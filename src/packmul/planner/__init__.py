"""Chooses the kernel for a call, without timing anything."""

from packmul.planner.buckets import bucket, buckets
from packmul.planner.choose import Plan, plan, ranking
from packmul.planner.estimate import estimate
from packmul.planner.request import Request

__all__ = ["Plan", "Request", "bucket", "buckets", "estimate", "plan", "ranking"]
