# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.pricing.invoice import InvoiceOptions as Choices  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.invoice import INVOICE_COLUMNS as ROLES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.invoice import UsageTotals as Usage  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.invoice import reconcile as reconcile  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.pricing.invoice import Reconciliation as Reconciliation  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Choices': ('trilemma.pricing.invoice', 'InvoiceOptions'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ROLES': ('trilemma.pricing.invoice', 'INVOICE_COLUMNS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Usage': ('trilemma.pricing.invoice', 'UsageTotals'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'reconcile': ('trilemma.pricing.invoice', 'reconcile'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Reconciliation': ('trilemma.pricing.invoice', 'Reconciliation'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
