# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.importers.reading import open_single_run as open_one  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import is_trilemma_run as is_our_run  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import open_runs as open_runs  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.importers.reading import open_run_or_runs as open_run_or_runs  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'open_one': ('trilemma.analysis.importers.reading', 'open_single_run'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_our_run': ('trilemma.analysis.importers.reading', 'is_trilemma_run'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'open_runs': ('trilemma.analysis.importers.reading', 'open_runs'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'open_run_or_runs': ('trilemma.analysis.importers.reading', 'open_run_or_runs'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
