# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.importers.reading import is_result_file as is_a_result  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import list_json_files as result_files  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import split_run_number as split_choice  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import read_imported_runs as read_runs  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import UnknownFileError as UnknownFileError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import natural_sort_key as natural_order  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import read_result_file as read_file  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'is_a_result': ('trilemma.analysis.importers.reading', 'is_result_file'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'result_files': ('trilemma.analysis.importers.reading', 'list_json_files'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'split_choice': ('trilemma.analysis.importers.reading', 'split_run_number'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_runs': ('trilemma.analysis.importers.reading', 'read_imported_runs'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UnknownFileError': ('trilemma.analysis.importers.reading', 'UnknownFileError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'natural_order': ('trilemma.analysis.importers.reading', 'natural_sort_key'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'read_file': ('trilemma.analysis.importers.reading', 'read_result_file'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
