"""What the gateway tells of itself: runs, metrics, spans and the status page."""
