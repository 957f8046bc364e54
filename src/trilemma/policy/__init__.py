"""Decisions about load, with no clock and no I/O: whoever runs them says what time it is."""
