"""Chooses the kernel for a call, without timing anything."""

from packmul.planner.candidates import Candidate as Candidate
from packmul.planner.choose import Plan as Plan
from packmul.planner.choose import favourite as favourite
from packmul.planner.choose import plan as plan
from packmul.planner.choose import ranking as ranking
from packmul.planner.estimate import estimate as estimate
from packmul.planner.estimate import limit as limit
from packmul.planner.request import Request as Request
from packmul.planner.request import bucket as bucket
