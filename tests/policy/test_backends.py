"""The circuit breaker and the load balancer."""

from trilemma.policy.backends import Balancer, CircuitBreaker, LoadBalancer


def test_a_breaker_cools_down_longer_each_time_and_forgives_rare_failures():
    breaker = CircuitBreaker()
    for number in range(100):
        if number % 4:
            breaker.succeed(probe=False)
        else:
            breaker.fail(0, probe=False)
    assert not breaker.is_open
    for _ in range(5):
        breaker.fail(0, probe=False)
    assert [breaker.allows(now_s) for now_s in (1.9, 2)] == [False, True]
    breaker.fail(2, probe=True)
    breaker.succeed(probe=False)
    assert [breaker.allows(now_s) for now_s in (5.9, 6)] == [False, True]
    breaker.succeed(probe=True)
    assert not breaker.is_open


def test_the_memory_of_prefixes_is_bounded_and_keeps_those_in_use():
    balancer = LoadBalancer(Balancer.PREFIX_AFFINITY, max_prefixes=20)
    chosen_for_hot_prefix = set()
    for number in range(500):
        balancer.choose("abc", [0, 0, 0], [number])
        chosen_for_hot_prefix.add(balancer.choose("abc", [0, 0, 0], ["hot"]))
    assert len(chosen_for_hot_prefix) == 1
    assert len(balancer._backend_by_prefix) + len(balancer._older_backend_by_prefix) <= 24
