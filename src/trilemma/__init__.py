"""Measure an LLM endpoint against a latency, cost and throughput target.

The `trilemma` command is the interface. Every module below this one is internal and may change.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
