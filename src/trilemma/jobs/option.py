"""TEMPORARY: use the value types of `trilemma.config.values`."""

from trilemma.config.values import DELAY, DURATION, USD_PER_HOUR

parse_span = DURATION.parse
parse_delay = DELAY.parse
parse_hourly = USD_PER_HOUR.parse
