"""What the APIs send and how their replies read. No I/O."""
