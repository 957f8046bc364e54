"""Adapts a client's request to what a backend's API and model accept, and the reply back to the client's API.

Start at `requests`, which applies the steps in order. A step either keeps the request's meaning and notes what it
changed in an `Adaptation`, or raises `UnsupportedError`.

    capabilities  what each API and each family of models accepts
    messages      the steps for a conversation's messages
    tools         the steps for tools and structured output
    adaptation    what was changed, and what must therefore be done to the reply
"""
