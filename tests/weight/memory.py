"""How much tensor memory a piece of code needs."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Ledger:
    """The bytes of the storages that it was shown, for as long as they live."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.peak = 0

    def add(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self.sizes and not tensor.is_meta:
            self.sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.sizes.pop, id(storage))
            self.peak = max(self.peak, sum(self.sizes.values()))


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not any(value.alias_info for value in func._schema.returns):
            for tensor in tree_leaves(result):
                if type(tensor) is Tensor:
                    self.ledger.add(tensor)
        return result


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most that `work` adds on `device` at any time, its result included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _Watch() as watch:
        work()
    return watch.ledger.peak
