"""Answers kept for reuse: by the exact request, or by the meaning of its last question."""
