# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.net.connection import Inflater as Inflater  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.connection import ParsedResponse as Response  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.connection import SERVER_TIMING as SERVER_TIMING  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.connection import MAX_HEADER_BYTES as LARGEST_HEAD  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Inflater': ('trilemma.net.connection', 'Inflater'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Response': ('trilemma.net.connection', 'ParsedResponse'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SERVER_TIMING': ('trilemma.net.connection', 'SERVER_TIMING'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LARGEST_HEAD': ('trilemma.net.connection', 'MAX_HEADER_BYTES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
