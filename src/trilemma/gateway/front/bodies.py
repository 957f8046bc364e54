# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.proxy.bodies import MAX_MODEL_LENGTH as LONGEST_MODEL  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.bodies import RequestBody as Body  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.bodies import MAX_DEPTH as DEEPEST  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.bodies import check_nesting as check_nesting  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.proxy.bodies import LENGTH_FIELDS as LENGTH_FIELDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'LONGEST_MODEL': ('trilemma.gateway.proxy.bodies', 'MAX_MODEL_LENGTH'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Body': ('trilemma.gateway.proxy.bodies', 'RequestBody'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'DEEPEST': ('trilemma.gateway.proxy.bodies', 'MAX_DEPTH'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'check_nesting': ('trilemma.gateway.proxy.bodies', 'check_nesting'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LENGTH_FIELDS': ('trilemma.gateway.proxy.bodies', 'LENGTH_FIELDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
