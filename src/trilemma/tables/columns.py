# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.files.columns import ColumnParser as Column  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import Floats as Floats  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import number_parsers as number_readings  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import cell_text as as_text  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import MAX_COUNT as LARGEST_COUNT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import are_valid_numbers as are_sound  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.files.columns import CellParser as Reading  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Column': ('trilemma.files.columns', 'ColumnParser'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Floats': ('trilemma.files.columns', 'Floats'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'number_readings': ('trilemma.files.columns', 'number_parsers'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'as_text': ('trilemma.files.columns', 'cell_text'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LARGEST_COUNT': ('trilemma.files.columns', 'MAX_COUNT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'are_sound': ('trilemma.files.columns', 'are_valid_numbers'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Reading': ('trilemma.files.columns', 'CellParser'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
