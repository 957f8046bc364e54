# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.storage import comparison_folder as comparison_folder  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import read_comparison as read_comparison  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import COMPARISON_FILE as COMPARISON  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import ComparisonFile as ComparisonFile  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.storage import write_comparison as write_comparison  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'comparison_folder': ('trilemma.records.storage', 'comparison_folder'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_comparison': ('trilemma.records.storage', 'read_comparison'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'COMPARISON': ('trilemma.records.storage', 'COMPARISON_FILE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ComparisonFile': ('trilemma.records.storage', 'ComparisonFile'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'write_comparison': ('trilemma.records.storage', 'write_comparison'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
