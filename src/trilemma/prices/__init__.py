"""What tokens and replicas cost, and what a provider billed."""
