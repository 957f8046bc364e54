"""A local process and all that it has started."""

import contextlib
import os

import psutil

from trilemma.errors import InputError
from trilemma.watch.watcher import UnreadableError


class ProcessTree:
    def __init__(self, name_or_id: str) -> None:
        try:
            self._root = psutil.Process(int(name_or_id)) if name_or_id.isdecimal() else _named(name_or_id)
            self.name = f"{self._root.name()} ({self._root.pid})"
            self._root.cpu_times()
        except psutil.AccessDenied:
            raise InputError(f"--process: this user may not look at process {name_or_id}") from None
        except (psutil.Error, OverflowError, ValueError):
            raise InputError(f"--process: no process has the id {name_or_id[:20]}") from None
        self._cpu_s, self._seen = 0.0, self._times()
        self.ids = set(self._seen)

    def __call__(self) -> dict[str, float]:
        try:
            seen = self._times()
        except psutil.Error:
            raise UnreadableError("the process ended during the run") from None
        # A child that has ended shows up again, with all its time, in what its parent has waited for.
        own = sum(times[0] - self._seen.get(pid, (0.0,))[0] for pid, times in seen.items())
        waited = sum(times[1] - self._seen.get(pid, (0.0, 0.0))[1] for pid, times in seen.items())
        counted = sum(times[0] + times[1] for pid, times in self._seen.items() if pid not in seen)
        self._cpu_s += max(0.0, own) + max(0.0, waited - counted)
        self._seen, self.ids = seen, set(seen)
        return {"process_cpu_s_total": self._cpu_s, "process_memory_bytes": sum(times[2] for times in seen.values())}

    def _times(self) -> dict[int, tuple[float, float, int]]:
        """Each one's own CPU time, that of its ended children, and its resident memory."""
        if not self._root.is_running() or self._root.status() == psutil.STATUS_ZOMBIE:
            raise psutil.NoSuchProcess(self._root.pid)
        found = {}
        for process in (self._root, *self._root.children(recursive=True)):
            with contextlib.suppress(psutil.Error), process.oneshot():
                cpu = process.cpu_times()
                waited = cpu.children_user + cpu.children_system
                found[process.pid] = cpu.user + cpu.system, waited, process.memory_info().rss
        return found


def _named(name: str) -> psutil.Process:
    matches = {
        process.pid: process
        for process in psutil.process_iter(["name", "ppid", "status"])
        if process.info["name"] == name and process.pid != os.getpid() and process.info["status"] != "zombie"
    }
    roots = [process for process in matches.values() if process.info["ppid"] not in matches]
    if not roots:
        raise InputError(f"--process: no process is called {name[:60]!r}; give its exact name, or its id")
    if len(roots) > 1:
        ids = ", ".join(str(process.pid) for process in roots[:10])
        raise InputError(f"--process: {len(roots)} processes are called {name} ({ids}); give the id of one")
    return roots[0]
