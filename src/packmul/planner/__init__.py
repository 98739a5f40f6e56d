"""Chooses the kernel for a call from the hardware's facts, without timing anything."""

from packmul.planner.choose import Plan, plan

__all__ = ["Plan", "plan"]
