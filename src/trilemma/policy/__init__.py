"""Rules for admitting, routing and scaling load. They have no clock and do no I/O: the caller passes the time.

The gateway and the capacity simulator run these same classes. Start with `admission.py`, which decides whether a
request starts, waits or is shed. It routes over `backends.py`, and queues and degrades with `overload.py`.
`adaptive.py` and `start_limit.py` learn a backend's concurrency limit. `limits.py` has rate limits and budgets, and
`autoscaling.py` decides the number of replicas.
"""
