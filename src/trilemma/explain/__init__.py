"""Where a pipeline spends its time and money, from its traces."""
