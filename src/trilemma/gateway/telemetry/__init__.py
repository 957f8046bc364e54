"""What the gateway reports about itself: run folders, Prometheus metrics, spans and the status page.

Start at `observer.py`, which takes each finished request to the others. All this shares an event loop with streams, so
long work is done in slices, on a thread or in another process. `metrics.py` explains how to add a metric.
"""
