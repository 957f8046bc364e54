"""The dispatcher: limits, budgets, the queue, the ladder and the choice of a back end, for all workers."""
