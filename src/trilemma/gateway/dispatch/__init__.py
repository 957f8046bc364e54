"""Makes every decision about a gateway's requests, in one process: admission, routing, failover, limits and budgets.

Start with `dispatcher.py`. It runs `policy/admission.py` on the pools and tickets of `tickets.py`, and does no I/O.
Money goes from `charges.py` (prices and plans) through `budgets.py` (reservations) to `ledger.py` (accounts). Only
three modules do I/O: `journal.py` saves spending, `shared_ledger.py` shares it through Valkey, and `health.py` polls
the backends.
"""
