"""How requests are shared among replicas. It is apart from the fleet so that --help loads no engine."""

from enum import StrEnum

MOST_REPLICAS = 10_000


class Balancer(StrEnum):
    ROUND_ROBIN = "round-robin"
    LEAST_LOADED = "least-loaded"  # fewest requests in flight
    PREFIX_AFFINITY = "prefix-affinity"  # where its longest known prefix last went, unless that one is well above par
