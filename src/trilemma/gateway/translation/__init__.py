"""Adapts a request to what a backend's API and model accept, and its reply back to the client's API."""
