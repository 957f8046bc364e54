# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.overrides import select_prices as prices_for  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import is_hosted as is_hosted  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import select_costs as costs_for  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import is_provider_url as is_a_providers  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import select_charges as charges_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import build_extra_prices as extras_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import stated_prices as own_prices  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.overrides import extra_prices as extra_prices  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'prices_for': ('trilemma.analysis.overrides', 'select_prices'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_hosted': ('trilemma.analysis.overrides', 'is_hosted'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'costs_for': ('trilemma.analysis.overrides', 'select_costs'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'is_a_providers': ('trilemma.analysis.overrides', 'is_provider_url'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'charges_of': ('trilemma.analysis.overrides', 'select_charges'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'extras_of': ('trilemma.analysis.overrides', 'build_extra_prices'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'own_prices': ('trilemma.analysis.overrides', 'stated_prices'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'extra_prices': ('trilemma.analysis.overrides', 'extra_prices'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
