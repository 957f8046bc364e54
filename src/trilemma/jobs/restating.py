# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.overrides import RunOverrides as Restater  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import StoredTargets as Aims  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import ResolvedTerms as Terms  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Restater': ('trilemma.analysis.overrides', 'RunOverrides'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Aims': ('trilemma.analysis.overrides', 'StoredTargets'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Terms': ('trilemma.analysis.overrides', 'ResolvedTerms'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
