# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.credentials import find_api_key as key_for  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.credentials import EndpointKey as Key  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.credentials import key_header_names as carriers_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'key_for': ('trilemma.loadgen.credentials', 'find_api_key'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Key': ('trilemma.loadgen.credentials', 'EndpointKey'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'carriers_of': ('trilemma.loadgen.credentials', 'key_header_names'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
