"""A gateway's worker, which moves the bytes between clients and backends. Start at `routes.py`, then `request.py`.

Three rules hold throughout:

- A token's path uses callbacks, since a coroutine for each token would cost more than all the rest.
- A finished request leaves no reference cycle, because the garbage collector almost never runs here.
- Time comes only from `WorkerState.clock` and the event loop, so that tests can replace both. A request has no timer:
  the worker calls its `check_deadlines` about ten times a second.
"""
