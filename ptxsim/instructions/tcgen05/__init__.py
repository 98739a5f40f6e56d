"""The tensor cores of sm100 and sm103.

As with `wgmma`, results are computed when an instruction is issued. What makes it asynchronous is
the bookkeeping of `ptxsim.tensor_order`.
"""

from ptxsim.instructions.tcgen05 import allocation, mma, moves, ordering

__all__ = ["allocation", "mma", "moves", "ordering"]
