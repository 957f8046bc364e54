# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.comparison import LiveComparison as Interleaving  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.comparison import resolve_variants as variants_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.comparison import forecast_variant as forecast_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.loadgen.comparison import variant_order as turns  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Interleaving': ('trilemma.loadgen.comparison', 'LiveComparison'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'variants_of': ('trilemma.loadgen.comparison', 'resolve_variants'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'forecast_of': ('trilemma.loadgen.comparison', 'forecast_variant'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'turns': ('trilemma.loadgen.comparison', 'variant_order'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
