# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.net.connection import fetch as fetch  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.connection import MAX_FETCH_BYTES as LARGEST_BODY  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.connection import FetchResult as Fetched  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'fetch': ('trilemma.net.connection', 'fetch'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LARGEST_BODY': ('trilemma.net.connection', 'MAX_FETCH_BYTES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Fetched': ('trilemma.net.connection', 'FetchResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
