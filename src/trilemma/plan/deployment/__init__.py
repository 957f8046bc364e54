"""A whole deployment over time: pools that scale, tiers, a queue, a ladder and outages, on one virtual clock."""
