"""Builds the requests and parses the replies of each model API, without any I/O.

Start at `apis`, which lists the APIs. `openai`, `responses`, `anthropic`, `gemini`, `bedrock` and `ollama` each turn a
request into that API's body, and parse its replies. They share these:

    request       `ModelRequest`, a request that is not yet in any API's form
    reply         `Reply`, the incremental parser that each API subclasses
    usage         the token counts, timings and billing details that a reply reports
    failures      what an HTTP status or an error's body means, and whether to retry

`translation/` adapts a client's chat request to another provider, for the gateway.
"""
