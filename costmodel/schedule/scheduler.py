"""The virtual scheduler: each lane runs one task at a time, in the order that a queue hands them out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar, cast

from costmodel.common.errors import OptionError


@dataclass(slots=True, eq=False)
class Task:
    """A kernel or a transfer. A `ReadyQueue` may read every field, and must change none."""

    name: str
    #: A device's name, or "a->b" for a link.
    lane: str
    #: All its repeats together.
    duration_s: float
    needs: Sequence[Task] = field(default=(), repr=False)
    priority: float = 0
    is_transfer: bool = False
    repeats: int = 1
    #: The host's time to issue all its repeats.
    issue_s: float = 0.0
    #: The lane whose host issues it. "": its own.
    host: str = ""
    #: That host waits for it to end, as it does to read a value or to copy pageable memory.
    stalls_host: bool = False

    #: Set before it is pushed: when the last of `needs` ended.
    ready_s: float = 0.0
    start_s: float = 0.0
    #: The first part of start to end, in which its lane stands idle until the host has issued it.
    wait_s: float = 0.0
    end_s: float = 0.0
    #: When the host had finished issuing it.
    issued_s: float = 0.0


class ReadyQueue(Protocol):
    """Holds the tasks whose inputs are all scheduled."""

    def push(self, task: Task) -> None: ...

    def pop(self) -> Task: ...

    def __len__(self) -> int: ...


AnyTask = TypeVar("AnyTask", bound=Task)


def schedule(tasks: Sequence[AnyTask], queue: ReadyQueue, lead_s: Mapping[str, float]) -> list[AnyTask]:
    """Set every task's times, and return them in the order taken. Names must be unique.

    A lane's host issues its tasks one after another, ahead of the lane, starting `lead_s` into the run.
    """
    followers: dict[Task, list[Task]] = defaultdict(list)
    unmet: dict[Task, int] = {}
    for task in tasks:
        unmet[task] = len(task.needs)
        for need in task.needs:
            followers[need].append(task)
        if not task.needs:
            queue.push(task)

    free_s: dict[str, float] = defaultdict(float)
    host_s: dict[str, float] = defaultdict(float, lead_s)
    order: list[Task] = []
    while len(queue):
        taken = queue.pop()
        if not isinstance(taken, Task) or unmet.pop(taken, 1):
            raise OptionError(f"policy: pop() must return each pushed task once, but returned {taken!r:.80}.")
        lane, host, duration_s = taken.lane, taken.host or taken.lane, taken.duration_s
        start_s = free_s[lane]
        taken.start_s = start_s = start_s if start_s > taken.ready_s else taken.ready_s
        taken.issued_s = host_s[host] = issued_s = host_s[host] + taken.issue_s
        if issued_s > start_s and duration_s:
            # Only the last repeat has to wait for all the issuing.
            taken.wait_s = max(issued_s - start_s - duration_s * (1 - 1 / taken.repeats), 0.0)
        taken.end_s = free_s[lane] = end_s = start_s + taken.wait_s + duration_s
        if taken.stalls_host and end_s > issued_s:
            host_s[host] = end_s
        order.append(taken)
        for follower in followers.pop(taken, ()):
            if end_s > follower.ready_s:
                follower.ready_s = end_s
            unmet[follower] -= 1
            if not unmet[follower]:
                queue.push(follower)
    if unmet:
        raise OptionError(f"policy: the queue lost tasks; {next(iter(unmet)).name!r} never came out of it.")
    return cast("list[AnyTask]", order)
