"""Loads fused layers whose act-order or static scale changes, while a graph may use their joint.

A graph would not see a layer leave its joint, and a layer sees only its own part of a state. So the
new values wait until there are some for all rows, and the load fails if there never are.
"""

from typing import TYPE_CHECKING

from packmul.layouts.tiles import TiledLayout
from packmul.nn.linear import Linear
from packmul.weight.captures import REMEDY, graphs_exist

if TYPE_CHECKING:
    from packmul.nn.joint import Joint


def may_be_captured(joint: "Joint") -> bool:
    return type(joint.weight._layout) is TiledLayout and graphs_exist()


class _Waiting(str):
    """An error of `load_state_dict`, which is withdrawn once the joint has taken all its layers."""

    joint: "Joint"
    layers: dict[int, Linear]


def postpone(joint: "Joint", index: int, values: Linear, prefix: str, errors: list[str]) -> None:
    earlier = (each for each in errors if isinstance(each, _Waiting) and each.joint is joint)
    if (error := next(earlier, None)) is None:
        error = _Waiting(
            f"cannot load {prefix}weight: its act-order or static activation scale differs from "
            f"that of the layers that it is fused with, so it has to move; {REMEDY}"
        )
        error.joint, error.layers = joint, {}
        errors.append(error)
    error.layers[index] = values
    if joint.refill(error.layers):
        errors[:] = [each for each in errors if each is not error]
