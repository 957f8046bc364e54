# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.settings import expand_header as fill_header  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.settings import parse_header as parse_header  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.settings import find_header_variables as variables_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.credentials import find_body_secrets as secrets_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.settings import MAX_JSON_DEPTH as DEEPEST  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'fill_header': ('trilemma.loadgen.settings', 'expand_header'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'parse_header': ('trilemma.loadgen.settings', 'parse_header'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'variables_in': ('trilemma.loadgen.settings', 'find_header_variables'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'secrets_in': ('trilemma.loadgen.credentials', 'find_body_secrets'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'DEEPEST': ('trilemma.loadgen.settings', 'MAX_JSON_DEPTH'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
