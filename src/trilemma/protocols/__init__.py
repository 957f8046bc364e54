"""Builds the requests and parses the replies of each model API, without any I/O.

Start at `apis.py`, which lists the APIs. Each has a module that turns a `ModelRequest` (`request.py`) into a body and
subclasses `Reply` (`reply.py`). `translation/` adapts a client's chat request to another provider for the gateway.
"""
