"""What `trilemma serve` and `trilemma keys` do: from a file or flags to a running gateway."""
