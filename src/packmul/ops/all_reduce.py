"""A matmul fused with its all-reduce. docs/all_reduce.md says what it promises.

`Endpoint` is one rank's use of inboxes that already exist, and `Exchange` gets them from torch's
symmetric memory.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor

from packmul._torch import EffectType, import_symmetric_memory
from packmul.kernels import all_reduce as kernels
from packmul.kernels.launch import Buffer, Recipe
from packmul.layouts.text import layout_from_text
from packmul.ops.activations import autocast, check_width, stored_columns
from packmul.ops.checks import check_options
from packmul.ops.matmul import Matmul, Weights
from packmul.ops.prepared import Choose, is_direct, run
from packmul.weight.checks import (
    HALF_DTYPES,
    check_dense,
    check_operand,
    check_weight,
    needs_grad,
)
from packmul.weight.tensor import Weight

_MAX_TIMEOUT = 86_400
# Every rank sends all of its sums to every other. So many rows of 8192 channels are 4 MiB, or about
# 9 us at the nominal rate of an H100's links. It is an estimate of where NCCL catches up.
_DEFAULT_ROWS = 128

# An operator cannot take an object, so it takes a name from here.
_endpoints: weakref.WeakValueDictionary[str, "Endpoint"] = weakref.WeakValueDictionary()
_names = map(str, itertools.count())


@dataclass(frozen=True)
class Limits:
    """The largest call, and the seconds for which a rank waits for the others."""

    max_tokens: int
    max_channels: int
    timeout: float

    def __post_init__(self) -> None:
        for name, size in (("max_tokens", self.max_tokens), ("max_channels", self.max_channels)):
            if type(size) is not int or size < 1:
                raise ValueError(f"{name} is {size!r}; it must be a positive integer")
        if self.max_tokens * self.max_channels > kernels.MAX_SUMS:
            raise ValueError(
                f"max_tokens is {self.max_tokens} and max_channels is {self.max_channels}; "
                f"their product must be at most {kernels.MAX_SUMS}"
            )
        if type(self.timeout) not in (int, float) or not 0 < self.timeout <= _MAX_TIMEOUT:
            raise ValueError(
                f"timeout is {self.timeout!r}; it must be a positive number of seconds, "
                f"at most {_MAX_TIMEOUT}"
            )

    @property
    def slot_vectors(self) -> int:
        return kernels.count_vectors(self.max_tokens, self.max_channels)


class AllReduceCall(NamedTuple):
    layout: str
    peers: kernels.Peers
    batch_invariant: bool
    config: str | None

    def record(
        self,
        recipe: Recipe,
        choose: Choose,
        x: Buffer,
        data: Buffer,
        bias: Buffer | None,
        x_scale: Buffer | None,
    ) -> None:
        """Whatever can be refused is refused here, since sums that were sent must also be added."""
        weights = Weights(self.layout, data, bias, self.batch_invariant, self.config)
        y = recipe.output((*x.shape[:-1], weights.layout.n), x.dtype)
        if x.rows:
            epilogue = kernels.SendingEpilogue(ranks=len(self.peers.inboxes))
            matmul = Matmul(recipe, choose, weights, x.rows, x.dtype, epilogue)
            matmul.read(x, x_scale)
            matmul.launch(self.peers.pack())
            kernels.add_sums(recipe, self.peers, y)


def new_inbox(
    ranks: int, limits: Limits, device: torch.device, empty: Callable[..., Tensor] = torch.empty
) -> Tensor:
    """Returns an empty inbox, which is ready once the current stream has finished."""
    inbox = empty(kernels.inbox_words(ranks, limits.slot_vectors), dtype=torch.int32, device=device)
    inbox[: kernels.HEADER_WORDS] = 0
    inbox[kernels.HEADER_WORDS :] = kernels.EMPTY
    return inbox


class Endpoint:
    """One rank. All must make the same calls in the same order, and on one stream at a time."""

    def __init__(self, inboxes: Sequence[Tensor], rank: int, limits: Limits) -> None:
        """Takes every rank's inbox, at an address that this rank's GPU can write to."""
        self.rank, self.ranks, self.limits = rank, len(inboxes), limits
        self.device = inboxes[rank].device
        self._inboxes = tuple(inboxes)
        # The GPU writes a failure here, where the host can look without waiting for anything.
        pinned = self.device.type == "cuda"
        self._alarm = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._failure = self._alarm.numpy()
        addresses = tuple(inbox.data_ptr() for inbox in inboxes)
        alarm, patience = self._alarm.data_ptr(), round(limits.timeout * 1e9)
        self._peers = kernels.Peers(addresses, rank, limits.slot_vectors, alarm, patience)
        self._name = next(_names)
        _endpoints[self._name] = self

    def fits(self, x: Tensor, w: Weight, bias: Tensor | None = None) -> bool:
        """Tells whether `linear` takes this call, from nothing in which ranks may differ."""
        x = autocast(x)
        return x.dtype in HALF_DTYPES and self._holds(x, w) and not needs_grad(x, bias)

    def linear(
        self,
        x: Tensor,
        w: Weight,
        bias: Tensor | None = None,
        *,
        batch_invariant: bool = False,
        config: str | None = None,
    ) -> Tensor:
        """Returns the sum over the ranks of `x @ w.T`, plus rank 0's bias, in x's dtype.

        Ranks agree on that dtype and on the shape of the result. All else may differ.
        """
        check_weight("w", w)
        x = autocast(check_dense("x", x))
        self._check_call(x, w, bias)
        check_options(w._cell.layout, x.dtype, batch_invariant, config)
        if w._columns is not None:
            x = stored_columns(x, w._columns)
        call = x, w._packed, w._cell.text, bias if self.rank == 0 else None, w._x_scale
        reduce = _run if is_direct((x, w._packed, bias)) else _operator
        y: Tensor = reduce(self._name, *call, batch_invariant, config)
        return y

    def check(self) -> None:
        """Raises if a call that has run so far has failed. It does not wait for the GPU.

        `linear` begins with this; the replay of a CUDA graph does not.
        """
        if failure := self._failure.item():
            raise RuntimeError(
                f"the fused all-reduce gave up waiting for rank {failure - 1}, and its results "
                "since then are NaN. That rank has stopped, made other calls than its peers, or "
                f"fell more than timeout={self.limits.timeout} seconds behind. To go on, make a "
                "new exchange on every rank"
            )

    def __deepcopy__(self, memo: object) -> Self:
        """The peers know only these inboxes, so a copied model shares them."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a fused all-reduce cannot be pickled; save the model's state_dict instead")

    def _holds(self, x: Tensor, w: Weight) -> bool:
        tokens = math.prod(x.shape[:-1])
        return tokens <= self.limits.max_tokens and w._cell.layout.n <= self.limits.max_channels

    def _check_call(self, x: Tensor, w: Weight, bias: Tensor | None) -> None:
        n = w._cell.layout.n
        if w._packed.dim() > 1:
            raise ValueError(f"w has shape {list(w.shape)}; it must be [N, K]")
        for name, device in (("x", x.device), ("w", w._packed.device)):
            if device != self.device:
                raise ValueError(f"{name} is on {device}; it must be on {self.device}")
        if x.dtype not in HALF_DTYPES:
            raise TypeError(f"x.dtype is {x.dtype}; it must be torch.float16 or torch.bfloat16")
        check_width(x, w)
        if bias is not None:
            check_operand("bias", bias, [n], self.device)
        if not self._holds(x, w):
            raise ValueError(
                f"the result has shape {[*x.shape[:-1], n]}; it must fit max_tokens="
                f"{self.limits.max_tokens} and max_channels={self.limits.max_channels}"
            )
        if needs_grad(x, bias):
            raise ValueError(
                "x or bias requires grad, but the fused all-reduce has no gradient; use no_grad()"
            )


class Exchange(Endpoint):
    """This process's endpoint in a group. Making one is a collective call.

    It must outlive the CUDA graphs that capture its calls.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        device: torch.device | str,
        max_tokens: int | None = None,
        max_channels: int = 16384,
        timeout: float = 300,
    ) -> None:
        device = torch.device(device)
        if device.type != "cuda" or not torch.cuda.is_available():
            found = "" if device.type != "cuda" else ", but torch finds none"
            raise RuntimeError(
                f"device is {device}; the fused all-reduce needs an NVIDIA GPU{found}"
            )
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError("the fused all-reduce needs torch.distributed.init_process_group")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}; it must be a process group that has this rank")
        if (ranks := group.size()) > kernels.MAX_RANKS:
            raise ValueError(
                f"group has {ranks} ranks; the fused all-reduce takes at most {kernels.MAX_RANKS}"
            )
        max_tokens = _DEFAULT_ROWS // ranks if max_tokens is None else max_tokens
        limits = Limits(max_tokens, max_channels, timeout)
        with torch.cuda.device(device):
            super().__init__(_symmetric_inboxes(group, limits), group.rank(), limits)


def _symmetric_inboxes(group: "dist.ProcessGroup", limits: Limits) -> list[Tensor]:
    """Makes them on the current device. All are ready by the time any rank has returned."""
    everyone: list[Limits | None] = [None] * group.size()
    dist.all_gather_object(everyone, limits, group)
    if len(set(everyone)) > 1:
        raise ValueError(f"the ranks ask for {everyone}; they must all give the same limits")

    device = torch.device("cuda", torch.cuda.current_device())
    try:
        symmetric_memory = import_symmetric_memory()
        own = new_inbox(group.size(), limits, device, symmetric_memory.empty)
        torch.cuda.synchronize()
        handle = symmetric_memory.rendezvous(own, group)
        inboxes = [
            own if rank == group.rank() else handle.get_remote_tensor(rank, own.shape, own.dtype)
            for rank in range(group.size())
        ]
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "the fused all-reduce needs torch's symmetric memory, and so GPUs that can write to "
            f"each other's memory, one for each rank. Setting it up failed with: {error}"
        ) from error
    dist.barrier(group)  # for memory that torch has shared before, a rendezvous waits for nobody
    return inboxes


def _run(
    endpoint: str,
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    x_scales: Tensor | None,
    batch_invariant: bool,
    config: str | None,
) -> Tensor:
    (own := _endpoints[endpoint]).check()
    call = AllReduceCall(layout, own._peers, batch_invariant, config)
    y: Tensor = run(call, (x, data, bias, x_scales))
    return y


_operator = torch.library.custom_op("packmul::linear_all_reduce", _run, mutates_args=())


@_operator.register_fake
def _(endpoint: str, x: Tensor, data: Tensor, layout: str, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], layout_from_text(layout).n)


# Ranks compile different graphs, so a compiler must neither reorder these calls nor drop one.
_operator.register_effect(EffectType.ORDERED)
