"""Adapts a client's request to what a backend's API and model accept, and the reply back to the client's API.

Start at `requests.py`, which applies the steps in order. What each model accepts is in `capabilities.py`. A step either
keeps the request's meaning and notes what it changed in an `Adaptation`, or raises `UnsupportedError`.
"""
