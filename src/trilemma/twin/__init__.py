"""A model of one inference engine."""
