"""Scoring answers against a golden set."""
