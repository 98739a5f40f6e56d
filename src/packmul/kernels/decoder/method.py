"""What every way of turning codes into weights has in common."""

from abc import ABC, abstractmethod

from packmul.kernels.decoder import groups
from packmul.layouts.placement import Piece
from packmul.layouts.tiles import WeightTile


class Method(ABC):
    """A method's code sees `step`, `group` and `channel`, which are constants once unrolled."""

    operations = 1  # for each register, beyond the shifts and masks that fetch its codes
    group_operations = 3
    headers: tuple[str, ...] = ()
    table_bytes = 0  # of shared memory
    table_registers = 0  # that stay alive from one step to the next
    in_order = True  # a step may leave work for the next

    rebias = 0
    """Weights come out with this much too little exponent, which the finished sums get back."""

    def __init__(self, tile: WeightTile) -> None:
        self.tile, self.format = tile, tile.scheme.format
        self.sum_groups = tile.groups
        self.targets = [tile.placement.targets(channel) for channel in (0, 1)]

    def arrays(self) -> list[groups.Array]:
        return [groups.load_section(*item) for item in self.tile.sections.items()]

    def fill(self) -> list[str]:
        """Returns the lines that fill the table, if there is one."""
        return []

    def scale(self) -> str:
        """Returns the scale that is left for the sums, or that `scale_pair` rounds."""
        if "scales" not in self.tile.sections:
            return "1"
        return groups.two_level(self.tile, "scales", "outer_scales", "group")

    def before_step(self) -> list[str]:
        return []

    @abstractmethod
    def weights(self, register: int) -> str:
        """Returns the expression for one of the registers that a lane fills from a weight tile."""

    def pieces(self, register: int) -> list[Piece]:
        return self.tile.placement.pieces(register, self.targets[register % 2])

    def codes(self, register: int, ones: int = 0) -> str:
        """Returns a register's codes at their targets, with `ones` around them."""
        text = self.in_every_cell(ones) if ones else ""
        for word, shift, bits in self.pieces(register):
            moved = f" >> {shift}" if shift > 0 else f" << {-shift}" if shift else ""
            source, mask = f"codes[{word}]{moved}", self.in_every_cell(bits)
            text = f"and_or({source}, {mask}, {text})" if text else f"{source} & {mask}"
        return text

    def in_every_cell(self, bits: int) -> str:
        placement = self.tile.placement
        return "0x" + f"{bits:0{placement.cell_bits // 4}x}" * placement.cells
