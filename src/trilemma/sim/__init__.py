"""The engine model, served over HTTP."""
