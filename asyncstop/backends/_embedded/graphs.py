"""Replays a decoding step as a CUDA graph, which spares Python from launching each kernel."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

logger = logging.getLogger("asyncstop")

_MAX_GRAPHS = 128
_TOLERANCE = 0.02
"""The mean error allowed in a replay's logprobs, since a few kernels add in no fixed order."""

_CAPTURING = threading.Lock()
"""torch allows one capture at a time in a process."""

Step = Callable[[], torch.Tensor]

NewRecorder = Callable[[torch.device], "CudaRecorder"]


class CudaRecorder:
    """Captures CUDA graphs, which share their working memory and so must not run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._first: Any = None

    def record(self, step: Step) -> Step:
        """A function that repeats the work of `step`, and always returns the same tensor."""
        # Not torch.cuda.graph, which empties the allocator's cache at each capture, and leaves the
        # thread on the wrong stream after one that fails.
        graph: Any = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with _CAPTURING, torch.cuda.stream(self._stream):
                step()  # cuBLAS sets itself up for each thread and stream, but not in a capture.
                self._stream.synchronize()
                pool = self._first.pool() if self._first else None
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)
        # A memory pool lasts only as long as a graph that uses it.
        self._first = self._first or graph

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay


def release_memory() -> None:
    """Return torch's unused GPU memory to the driver. A capture that needs it cannot do that."""
    with _CAPTURING:
        torch.cuda.empty_cache()


@dataclass(slots=True)
class _Graph:
    """One shape of step. A CUDA graph has only its inputs' addresses, so this keeps them alive."""

    inputs: list[torch.Tensor]
    replay: Step | None = None
    trusted: bool = False


class Graphs:
    """Runs steps, and replays those whose shape has come up before.

    The first step of a shape runs as usual, and the second is also recorded. The third is replayed
    and run as usual, and the graph is trusted only if the two agree. If that or a capture fails,
    every later step runs as usual. So running a step twice must do no harm.

    Args:
        device: Where the steps run.
        new_recorder: Makes a recorder for the device. With None, nothing is recorded.
    """

    def __init__(self, device: torch.device, new_recorder: NewRecorder | None) -> None:
        self._device = device
        self._new_recorder = new_recorder
        self._recorder: CudaRecorder | None = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._inspected = False

    def clear(self) -> None:
        """Forget every graph. Call this before replacing any tensor that the steps use."""
        self._graphs.clear()
        self._recorder = None

    def run(
        self, function: Callable[..., torch.Tensor], count: int, inputs: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """``function(count, *inputs)`` on the device. The next call may overwrite the result."""
        key = (count, *(tensor.shape for tensor in inputs))
        graph = self._graphs.get(key)
        if graph is None:
            inputs = [tensor.to(self._device) for tensor in inputs]
            if self._new_recorder:
                if len(self._graphs) >= _MAX_GRAPHS:
                    self.clear()
                self._graphs[key] = _Graph([tensor.clone() for tensor in inputs])
            return function(count, *inputs)
        for buffer, tensor in zip(graph.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        if graph.replay and graph.trusted:
            return graph.replay()
        step = partial(function, count, *graph.inputs)
        try:
            if graph.replay:
                return self._check(graph, graph.replay, step)
            return self._record(graph, step)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            logger.warning("decoding without CUDA graphs, which is slower: %s", error)
            self._new_recorder = None
            self.clear()
        return step()

    def _record(self, graph: _Graph, step: Step) -> torch.Tensor:
        assert self._new_recorder
        if not self._inspected:
            # A capture that fails can leave torch's CUDA state unusable, so look before trying.
            with RejectHostAccess():  # type: ignore[no-untyped-call]
                step()
            self._inspected = True
        self._recorder = self._recorder or self._new_recorder(self._device)
        graph.replay = self._recorder.record(step)
        return step()

    def _check(self, graph: _Graph, replay: Step, step: Step) -> torch.Tensor:
        """Compare on other inputs than were recorded, which reveals any value that was frozen."""
        replayed = replay().clone()
        usual = step()
        # Rounding may change a token, so compare only the top logprobs of `sampling.sample`.
        got, expected = replayed[:, 1, 1:], usual[:, 1, 1:]
        gap = (got - expected).abs().nan_to_num(torch.inf)[expected.isfinite()].mean().item()
        if gap > _TOLERANCE:
            raise RuntimeError(f"a replayed step's logprobs were off by {gap:.2g} on average")
        graph.trusted = True
        logger.debug("checked a CUDA graph of %d rows, to within %.2g", len(usual), gap)
        return usual


class RejectHostAccess(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Raises on what a CUDA graph cannot hold: the host reading or sending a tensor's values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            result = func.decompose(*args, **kwargs or {})
        if result is not NotImplemented:
            return result
        result = func(*args, **kwargs or {})
        aten = torch.ops.aten
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            rejected = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func.overloadpacket in (aten._to_copy, aten.copy_):
            rejected = result.device != args[func.overloadpacket is aten.copy_].device
        elif func.overloadpacket is aten.lift_fresh:
            rejected = result.dim() > 0 or not result.is_cpu
        else:
            rejected = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
            )
        if rejected:
            raise RuntimeError(f"the model calls {func}, which waits for the host")
        return result
