"""Makes every decision about a gateway's requests, in one process: admission, routing, failover, limits and budgets.

Start with `dispatcher.py`. It runs `policy/admission.py` on the pools and tickets of `tickets.py`, and does no I/O.
`budgets.py` reserves money from the accounts of `ledger.py`. Only three modules do I/O: `journal.py` saves spending,
`shared_ledger.py` shares it through Valkey, and `health.py` polls the backends.
"""
