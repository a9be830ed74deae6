"""Which of the ready tasks runs next."""

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any

from costmodel.schedule.scheduler import ReadyQueue, Task


class FirstReady:
    """The earliest ready time, then the smaller name."""

    def __init__(self) -> None:
        self._heap: list[tuple[Any, str, Task]] = []

    def push(self, task: Task) -> None:
        heappush(self._heap, (task.ready_s, task.name, task))

    def peek(self) -> Task:
        return self._heap[0][2]

    def pop(self) -> Task:
        return heappop(self._heap)[2]

    def __len__(self) -> int:
        return len(self._heap)


class Priority(FirstReady):
    """The smallest priority, then as first-ready."""

    def push(self, task: Task) -> None:
        heappush(self._heap, ((task.priority, task.ready_s), task.name, task))


class Fifo:
    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()

    def push(self, task: Task) -> None:
        self._tasks.append(task)

    def pop(self) -> Task:
        return self._tasks.popleft()

    def __len__(self) -> int:
        return len(self._tasks)


class Lifo(Fifo):
    def pop(self) -> Task:
        return self._tasks.pop()


class Composite:
    """The earliest of each device's newest task and the first-ready transfer. A transfer wins a tie."""

    def __init__(self) -> None:
        self._stacks: dict[str, list[Task]] = {}
        self._transfers = FirstReady()

    def push(self, task: Task) -> None:
        if task.is_transfer:
            self._transfers.push(task)
        else:
            self._stacks.setdefault(task.lane, []).append(task)

    def pop(self) -> Task:
        heads = [stack[-1] for stack in self._stacks.values() if stack]
        if self._transfers:
            heads.append(self._transfers.peek())
        first = min(heads, key=lambda task: (task.ready_s, not task.is_transfer, task.name))
        return self._transfers.pop() if first.is_transfer else self._stacks[first.lane].pop()

    def __len__(self) -> int:
        return len(self._transfers) + sum(map(len, self._stacks.values()))


POLICIES: dict[str, Callable[[], ReadyQueue]] = {
    "first-ready": FirstReady,
    "fifo": Fifo,
    "lifo": Lifo,
    "priority": Priority,
    "composite": Composite,
}
