"""An assistant behind the gateway: its stages, and the order in which they run."""
