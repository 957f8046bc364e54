# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.importers.imported_run import imported_table as table_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.imported_run import summarize_imported as judged  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.imported_run import load_level_row as figures_for_a_fit  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.imported_run import imported_manifest as manifest_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'table_of': ('trilemma.analysis.importers.imported_run', 'imported_table'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'judged': ('trilemma.analysis.importers.imported_run', 'summarize_imported'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'figures_for_a_fit': ('trilemma.analysis.importers.imported_run', 'load_level_row'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'manifest_of': ('trilemma.analysis.importers.imported_run', 'imported_manifest'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
