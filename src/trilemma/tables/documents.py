# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.files.text import MAX_JSON_DEPTH as DEEPEST  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.text import json_depth as depth_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.text import read_json_values as documents  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'DEEPEST': ('trilemma.files.text', 'MAX_JSON_DEPTH'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'depth_of': ('trilemma.files.text', 'json_depth'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'documents': ('trilemma.files.text', 'read_json_values'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
