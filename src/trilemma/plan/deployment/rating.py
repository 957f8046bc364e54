# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.capacity.simulator.rating import Rating as Rating  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.rating import rate_replica as rate_a_replica  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.rating import DEFAULT_SCALE_TARGET as CALM  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.rating import CallTarget as CallTarget  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.capacity.simulator.rating import RatingTargets as RatingTargets  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Rating': ('trilemma.capacity.simulator.rating', 'Rating'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'rate_a_replica': ('trilemma.capacity.simulator.rating', 'rate_replica'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CALM': ('trilemma.capacity.simulator.rating', 'DEFAULT_SCALE_TARGET'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CallTarget': ('trilemma.capacity.simulator.rating', 'CallTarget'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RatingTargets': ('trilemma.capacity.simulator.rating', 'RatingTargets'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
