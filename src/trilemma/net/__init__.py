"""Sockets, TLS and HTTP: a client that knows when bytes arrived, and a small server."""
