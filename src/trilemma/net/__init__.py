"""Sockets, TLS and HTTP: a client that knows when each byte arrived, the HTTP server, and a Valkey client.

Start at `connection.py` for the client. A token's path through it is `poller.py`, `reader.py`, `connection.py`.
`sockets.py` (asyncio) and `stores.py` (valkey) stand apart so that a load worker imports neither library.
"""
