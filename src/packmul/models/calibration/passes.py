"""Forward passes that can be paused in the middle of any model.

A model's own code decides what runs after what, so each pass has a thread. That thread only keeps
its place: it hands every torch function to the thread that made it, and waits for the result. So
the order of the work is fixed, and there is one CUDA stream, one cuBLAS workspace and one team of
OpenMP threads, however many passes there are.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Raised(NamedTuple):
    error: BaseException


class _Closed(BaseException):
    """Unwinds a pass, through any `except Exception` of the model's."""


class Pass:
    """Runs `forward` up to each call that `pauses` picks, and gives the others to `execute`."""

    def __init__(
        self,
        forward: Callable[[], object],
        pauses: Callable[[Call], bool],
        execute: Callable[[Call], object],
    ) -> None:
        self.call: Call | None = None  # whose result it waits for; None once it has ended
        self._pauses, self._execute = pauses, execute
        self._calls: SimpleQueue[Call | _Raised | None] = SimpleQueue()
        self._results: SimpleQueue[object] = SimpleQueue()
        # packmul's own kernels are no torch functions, and run on their caller's stream.
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._thread = threading.Thread(target=self._run, args=(forward, stream), daemon=True)
        self._thread.start()

    def resume(self, result: object = None) -> None:
        """Starts the pass or answers its `call`, and returns when it next pauses or ends."""
        self.call = None
        self._results.put(result)
        while isinstance(message := self._calls.get(), Call):
            if self._pauses(message):
                self.call = message
                return
            try:
                self._results.put(self._execute(message))
            except Exception as error:  # the model may expect it
                self._results.put(_Raised(error))
        if message is not None:
            raise message.error

    def close(self) -> None:
        self.call = None
        self._results.put(_Raised(_Closed()))
        self._thread.join()

    def _run(self, forward: Callable[[], object], stream: torch.cuda.Stream | None) -> None:
        try:
            mode = _HandOver(self._calls, self._results)
            mode.wait()
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            with torch.no_grad(), mode:
                forward()
            self._calls.put(None)
        except _Closed:
            pass
        except BaseException as error:
            self._calls.put(_Raised(error))


class _HandOver(TorchFunctionMode):
    def __init__(self, calls: SimpleQueue[Any], results: SimpleQueue[object]) -> None:
        super().__init__()
        self._calls, self._results, self._is_closed = calls, results, False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_closed:  # the model's `finally` clauses are running, and nobody listens
            return func(*args, **kwargs)
        # A shape, a dtype or a device needs no work.
        is_property = getattr(func, "__name__", None) == "__get__"
        if is_property and not isinstance(value := func(*args), Tensor):
            return value
        self._calls.put(Call(func, args, kwargs))
        return self.wait()

    def wait(self) -> object:
        if isinstance(result := self._results.get(), _Raised):
            self._is_closed = isinstance(result.error, _Closed)
            raise result.error
        return result
