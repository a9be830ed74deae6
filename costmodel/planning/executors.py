"""Running a sweep's or a plan's points, here or on workers, and the executors that the commands start."""

import hashlib
import io
import multiprocessing
import os
import pickle
import signal
import zlib
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, as_completed
from contextlib import closing, contextmanager
from ctypes import c_bool
from dataclasses import astuple, replace
from threading import RLock, Thread
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import onnx

from costmodel.common.errors import OptionError
from costmodel.common.extras import require
from costmodel.common.progress import progress_bar
from costmodel.frontends.checked_graph import CheckedGraph, Source
from costmodel.ir.stored_tensors import light_copy, may_steer
from costmodel.planning.points import Evaluator, Failure


class Job(Protocol):
    """One point, as a worker runs it. Both it and its outcome can be pickled."""

    @property
    def row(self) -> int: ...

    def run(self, evaluator: Evaluator) -> Any: ...


#: A graph with its points; those of equal options are neighbours, as they share the most.
GraphPoints = tuple[CheckedGraph, Sequence[Job]]
#: A row with its outcome, which is a Failure where the executor lost it.
Done = tuple[int, Any]
#: Enough tasks to keep many workers even, yet none so long that Ctrl-C loses much.
_TASKS_WANTED, _MOST_POINTS_A_TASK = 64, 32
_GRAPHS_A_WORKER_KEEPS = 8
#: In a worker process, the graphs that it was sent. Its threads take turns, as they share the caches.
_evaluators: dict[str, Evaluator] = {}
_turn = RLock()
#: In a worker of `local_processes`, a flag in shared memory: the sweep wants no more points.
_stopped: Any = c_bool(False)
_CONNECT_TIMEOUT_S = 10


class _PackedGraph(NamedTuple):
    #: What a worker that has unpacked it knows it by.
    digest: str
    data: bytes


class _Task(NamedTuple):
    graph: _PackedGraph
    points: Sequence[Job]


def run_jobs(
    title: str,
    work: Sequence[GraphPoints],
    executor: Executor | None,
    outcomes: dict[int, Any],
    progress: bool | None,
) -> bool:
    """Adds to `outcomes`, and says whether Ctrl-C stopped it."""
    finished = run_here(work) if executor is None else run_on(executor, work)
    total = sum(len(points) for _, points in work)
    try:
        with closing(finished), progress_bar(title, total, progress) as advance:
            for row, outcome in finished:
                outcomes[row] = outcome
                advance()
    except KeyboardInterrupt:
        return True
    return False


def run_here(work: Sequence[GraphPoints]) -> Generator[Done, None, None]:
    for checked, points in work:
        evaluator = Evaluator(checked)
        for point in points:
            yield point.row, point.run(evaluator)


def run_on(executor: Any, work: Sequence[GraphPoints]) -> Generator[Done, None, None]:
    """In the order that they finish. Closing the generator cancels what has not begun.

    An executor cannot address its workers, so a task names its graph by digest, and a worker without that
    graph hands the task back. Each round sends the graph along with twice as many tasks as the last.
    """
    submitter = _Submitter(executor)
    tasks, copies = list(_tasks(work)), 1
    while tasks:
        futures: dict[Future[list[Done] | None], _Task] = {}
        sent: Counter[str] = Counter()
        try:
            for task in tasks:
                sent[task.graph.digest] += 1
                futures[submitter.submit(task, with_graph=sent[task.graph.digest] <= copies)] = task
            tasks, copies = [], 2 * copies
            for future in as_completed(futures):
                if (done := _result(future, futures[future])) is None:
                    tasks.append(futures[future])
                yield from done or ()
        finally:
            for future in futures:
                future.cancel()


def _tasks(work: Sequence[GraphPoints]) -> Iterator[_Task]:
    size = min(sum(len(points) for _, points in work) // _TASKS_WANTED + 1, _MOST_POINTS_A_TASK)
    for checked, points in work:
        try:
            graph = pack(checked)
        except Exception as error:  # pickle raises whatever the user's own objects do
            raise OptionError(f"Graph {checked.name!r} cannot be sent to a worker: {error}.") from error
        for start in range(0, len(points), size):
            yield _Task(graph, points[start : start + size])


def _result(future: Future[list[Done] | None], task: _Task) -> list[Done] | None:
    try:
        return future.result()
    except Exception as error:
        failure = Failure(f"The executor could not run this point. {Failure.of(error).message}")
        return [(point.row, failure) for point in task.points]


class _Submitter:
    """Submits tasks. Dask's scheduler can hold a graph for all workers, and hands it on when one is lost."""

    def __init__(self, executor: Any) -> None:
        if hasattr(executor, "get_executor"):
            executor = executor.get_executor()
        if not hasattr(executor, "submit"):
            raise OptionError(
                f"executor takes a concurrent.futures.Executor or a Dask Client, not {executor!r:.60}."
            )
        self._executor: Executor = executor
        is_dask = type(executor).__module__.startswith("distributed.")
        self._dask_client = getattr(executor, "_client", None) if is_dask else None
        self._held: dict[str, Any] = {}

    def submit(self, task: _Task, with_graph: bool) -> Future[list[Done] | None]:
        digest, data = task.graph
        try:
            graph = data if with_graph else None
            if self._dask_client is not None:
                if digest not in self._held:
                    # A task's result is made again after a loss; scattered data is not.
                    self._held[digest] = self._dask_client.submit(bytes, data, key=f"graph-{digest}")
                graph = self._held[digest]
            return self._executor.submit(evaluate_points, digest, graph, _Points(task.points))
        except RuntimeError as error:  # broken, or shut down
            refused: Future[list[Done] | None] = Future()
            refused.set_exception(error)
            return refused


class _Points:
    """Opaque, as Dask would search lists and tuples for tasks, and call a user's rule that it found."""

    def __init__(self, points: Sequence[Job]) -> None:
        self.points = points


def evaluate_points(digest: str, graph: bytes | None, batch: _Points) -> list[Done] | None:
    """What a worker runs. None if it has not been sent the graph."""
    with _turn:
        evaluator = _evaluators.pop(digest, None) or (Evaluator(unpack(graph)) if graph else None)
        if evaluator is None:
            return None
        _evaluators[digest] = evaluator
        if len(_evaluators) > _GRAPHS_A_WORKER_KEEPS:
            del _evaluators[next(iter(_evaluators))]
        return [(point.row, point.run(evaluator)) for point in batch.points if not _stopped.value]


def pack(checked: CheckedGraph) -> _PackedGraph:
    buffer = io.BytesIO()
    _WeightlessPickler(buffer).dump(checked)
    data = zlib.compress(buffer.getvalue(), level=1)
    return _PackedGraph(hashlib.sha256(data).hexdigest(), data)


def unpack(data: bytes) -> CheckedGraph:
    """Only for what `pack` made in the user's own process: we never unpickle a file."""
    checked: CheckedGraph = pickle.loads(zlib.decompress(data))
    return checked


class _WeightlessPickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Source) and item.value is not None and not may_steer(item.dtype, item.value.size):
            return Source, astuple(replace(item, value=None))
        if isinstance(item, onnx.TensorProto):
            return light_copy(item, None).__reduce__()
        if isinstance(item, onnx.FunctionProto):
            function = onnx.FunctionProto.FromString(item.SerializeToString())
            _drop_weights(function.node)
            return function.__reduce__()
        if isinstance(item, MappingProxyType):
            return _read_only, (dict(item),)
        return NotImplemented


def _read_only(attrs: dict[str, Any]) -> Mapping[str, Any]:
    return MappingProxyType(attrs)


def _drop_weights(nodes: Iterable[onnx.NodeProto]) -> None:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            attribute.t.CopyFrom(light_copy(attribute.t, None))
        _drop_weights(attribute.g.node)


@contextmanager
def local_processes(count: int) -> Iterator[Executor]:
    context = multiprocessing.get_context("spawn")
    stopped = context.RawValue(c_bool, False)
    pool = ProcessPoolExecutor(count, context, initializer=_start_worker, initargs=(stopped,))
    try:
        yield pool
    finally:
        stopped.value = True
        pool.shutdown(cancel_futures=True)


def _start_worker(stopped: Any) -> None:
    global _stopped
    _stopped = stopped
    # Ctrl-C reaches the workers too, and it is the sweep that should answer it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A parent that is killed outright cannot end its workers."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextmanager
def dask_cluster(address: str, timeout_s: float = _CONNECT_TIMEOUT_S) -> Iterator[Executor]:
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=timeout_s, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OptionError(
            f"No Dask scheduler answers at {address!r} ({error}). Start one with 'dask scheduler'."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=timeout_s)
        except TimeoutError as error:
            raise OptionError(
                f"The Dask scheduler at {address} has no workers. Start some with 'dask worker {address}'."
            ) from error
        yield client.get_executor()
