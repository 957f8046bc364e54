"""Finds the highest load that meets the targets. The name is plural because `trilemma.sweep` is the function."""
