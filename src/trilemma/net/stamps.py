# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.net.poller import WallClock as WallClock  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.poller import SO_TIMESTAMPNS as SO_TIMESTAMPNS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.poller import TIMESPEC as TIMESPEC  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'WallClock': ('trilemma.net.poller', 'WallClock'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SO_TIMESTAMPNS': ('trilemma.net.poller', 'SO_TIMESTAMPNS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TIMESPEC': ('trilemma.net.poller', 'TIMESPEC'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
