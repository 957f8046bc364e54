# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.workload.distributions import BurstSpec as AskedBurst  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import place_bursts as place_bursts  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import parse_stages as parse_stages  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import apply_bursts as with_bursts  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import BEFORE_BURST_S as CALM_BEFORE_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import AFTER_BURST_S as CALM_AFTER_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import follow_stages as shaped  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import MAX_RATE as HIGHEST_RATE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.workload.distributions import expected_requests as requests_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'AskedBurst': ('trilemma.workload.distributions', 'BurstSpec'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'place_bursts': ('trilemma.workload.distributions', 'place_bursts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'parse_stages': ('trilemma.workload.distributions', 'parse_stages'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'with_bursts': ('trilemma.workload.distributions', 'apply_bursts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CALM_BEFORE_S': ('trilemma.workload.distributions', 'BEFORE_BURST_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CALM_AFTER_S': ('trilemma.workload.distributions', 'AFTER_BURST_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'shaped': ('trilemma.workload.distributions', 'follow_stages'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'HIGHEST_RATE': ('trilemma.workload.distributions', 'MAX_RATE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'requests_in': ('trilemma.workload.distributions', 'expected_requests'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
