# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.files.columns import is_time_of_day as is_time_of_day  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import looks_like_datetime as looks_like_a_moment  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import datetime_parsers as moment_readings  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'is_time_of_day': ('trilemma.files.columns', 'is_time_of_day'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'looks_like_a_moment': ('trilemma.files.columns', 'looks_like_datetime'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'moment_readings': ('trilemma.files.columns', 'datetime_parsers'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
