"""From records to a summary, and from a summary to a verdict."""
