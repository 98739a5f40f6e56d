"""What torch's CUDA allocator would make of the tensors that some code creates on the CPU.

It follows the rules of c10's caching allocator under the `max_split_size_mb` with which vLLM loads
a model. Requests of up to 1 MiB have a pool of their own, and are left out.
"""

import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.v1.worker.gpu_worker import _MAX_SPLIT_SIZE_MB


@dataclass(eq=False)
class Block:
    size: float  # in MiB, as are all sizes here
    is_free: bool = True


class Allocator(TorchDispatchMode):
    """With a `scale`, each byte counts for so many, and a small model stands for a large one."""

    def __init__(self, scale: int = 1) -> None:
        super().__init__()
        self._unit, self._segments, self._seen = 2**20 / scale, [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not any(value.alias_info for value in func._schema.returns):
            for tensor in tree_leaves(result):
                if type(tensor) is Tensor and not tensor.is_meta:
                    self._note(tensor.untyped_storage())
        return result

    def allocated(self) -> float:
        return sum(b.size for segment in self._segments for b in segment if not b.is_free)

    def reserved(self) -> float:
        return sum(block.size for segment in self._segments for block in segment)

    def empty_cache(self) -> None:
        self._segments = [s for s in self._segments if not all(block.is_free for block in s)]

    def _note(self, storage) -> None:
        if id(storage) not in self._seen and storage.nbytes() > self._unit:
            self._seen.add(id(storage))
            block = self._take(storage.nbytes() / self._unit)
            # Python's object for a storage lives for as long as any tensor or slice uses it.
            weakref.finalize(storage, self._free, id(storage), block)

    def _take(self, size: float) -> Block:
        may_split = size < _MAX_SPLIT_SIZE_MB
        limit = _MAX_SPLIT_SIZE_MB if may_split else size + 20
        self._join_free_blocks()
        free = [(b, s) for s in self._segments for b in s if b.is_free and size <= b.size < limit]
        if not free:
            self._segments.append(segment := [Block(20 if size < 10 else size + -size % 2)])
            free = [(segment[0], segment)]
        block, segment = min(free, key=lambda pair: pair[0].size)
        if may_split and block.size - size > 1:
            segment.insert(segment.index(block) + 1, Block(block.size - size))
            block.size = size
        block.is_free = False
        return block

    def _free(self, key: int, block: Block) -> None:
        self._seen.remove(key)
        block.is_free = True

    def _join_free_blocks(self) -> None:
        for segment in self._segments:
            for i in range(len(segment) - 1, 0, -1):
                if segment[i].is_free and segment[i - 1].is_free:
                    segment[i - 1].size += segment.pop(i).size
