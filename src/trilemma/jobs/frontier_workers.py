"""Runs a frontier's simulations here, in other processes, or on a Ray cluster."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import TypeVar

from trilemma.errors import GeneratorError
from trilemma.jobs.settings import Settings
from trilemma.loadgen.coordinator import usable_cores
from trilemma.plan.frontier import Assessor

Job = TypeVar("Job")
Result = TypeVar("Result")
_assessor: Assessor | None = None  # a worker's


class Workers:
    """Each holds a copy of one assessor. `worth` is how many processes the search could keep busy."""

    def __init__(self, assessor: Assessor, settings: Settings, worth: int) -> None:
        self._assessor = assessor
        self._ray_address = settings["ray"]
        self._asked = settings["workers"]
        self._worth = worth
        self._pool: ProcessPoolExecutor | None = None

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        count = self._asked or min(usable_cores(), self._worth)
        if self._ray_address:
            from trilemma.loadgen import cluster

            cluster.connect(self._ray_address)
        elif count > 1:
            self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _begin, (self._assessor,))
        try:
            yield
        except BrokenProcessPool:
            raise GeneratorError("a worker process died, perhaps for lack of memory; lower --workers") from None
        finally:
            if self._pool:
                self._pool.shutdown(cancel_futures=True)

    def map(self, method: Callable[[Assessor, Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
        """Calls a method of the assessor for each job, and yields the results in order."""
        if self._ray_address:
            from trilemma.loadgen import cluster

            return cluster.map_on_cluster(partial(method, self._assessor), jobs, self._asked)
        if self._pool:
            return self._pool.map(partial(_call, method), jobs)
        return (method(self._assessor, job) for job in jobs)


def _begin(assessor: Assessor) -> None:
    global _assessor
    _assessor = assessor
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it


def _call(method: Callable[[Assessor, Job], Result], job: Job) -> Result:
    assert _assessor
    return method(_assessor, job)
