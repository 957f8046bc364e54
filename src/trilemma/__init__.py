"""Measure an LLM endpoint or a Python function against SLO targets for latency, cost and throughput.

The names in `__all__` and the `trilemma` command are the interface. Every module below this one is internal.
"""

from typing import TYPE_CHECKING, Any

from trilemma.errors import TrilemmaError

if TYPE_CHECKING:
    from trilemma.api import Result, Usage, bench, bench_async, open_run, sweep

__version__ = "1.1.0"

__all__ = ["Result", "TrilemmaError", "Usage", "__version__", "bench", "bench_async", "open_run", "sweep"]


def __getattr__(name: str) -> Any:
    """Imports the Python API on first use, since every worker process and every --help imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'trilemma' has no attribute {name!r}")
    from trilemma import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return list(__all__)
