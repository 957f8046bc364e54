"""Readings taken beside a run: the server's metrics, a local process, and this machine."""
