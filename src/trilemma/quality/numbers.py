# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.quality.scoring import AmbiguousNumberError as AmbiguousNumberError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import infer_decimal_mark as decimal_mark  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import parse_decimal as read_number  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import last_number as last_number  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.quality.scoring import last_number_readings as last_number_readings  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'AmbiguousNumberError': ('trilemma.quality.scoring', 'AmbiguousNumberError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'decimal_mark': ('trilemma.quality.scoring', 'infer_decimal_mark'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_number': ('trilemma.quality.scoring', 'parse_decimal'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'last_number': ('trilemma.quality.scoring', 'last_number'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'last_number_readings': ('trilemma.quality.scoring', 'last_number_readings'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
