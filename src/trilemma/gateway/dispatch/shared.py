# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.dispatch.shared_ledger import SharedLedger as SharedLedger  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.shared_ledger import LEASE_S as LEASE_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SharedLedger': ('trilemma.gateway.dispatch.shared_ledger', 'SharedLedger'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LEASE_S': ('trilemma.gateway.dispatch.shared_ledger', 'LEASE_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
