"""The instruction set, one family a module. Importing a module registers its decoders."""

from ptxsim.instructions import (
    bulk_copy,
    collective,
    control,
    convert,
    cp_async,
    floating,
    integer,
    load_store,
    mbarrier,
    mma,
    register_pool,
    synchronize,
    tcgen05,
    wgmma,
)

__all__ = [
    "bulk_copy",
    "collective",
    "control",
    "convert",
    "cp_async",
    "floating",
    "integer",
    "load_store",
    "mbarrier",
    "mma",
    "register_pool",
    "synchronize",
    "tcgen05",
    "wgmma",
]
