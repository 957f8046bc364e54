"""Finds the highest load that meets the targets."""
