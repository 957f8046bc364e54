"""Scores answers against a golden set.

Start with `GoldenCase` in `scoring.py`. `sandbox.py` bounds the time that a user's pattern, schema or text can take.
"""
