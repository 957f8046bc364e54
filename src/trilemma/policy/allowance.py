# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.policy.limits import Limits as Terms  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import Period as Period  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import RateLimit as Rate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import Amount as Amount  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import periods_at as periods_at  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import Account as Account  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import LimitKind as Limit  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import Denial as Denial  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.policy.limits import BudgetPeriod as Span  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Terms': ('trilemma.policy.limits', 'Limits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Period': ('trilemma.policy.limits', 'Period'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Rate': ('trilemma.policy.limits', 'RateLimit'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Amount': ('trilemma.policy.limits', 'Amount'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'periods_at': ('trilemma.policy.limits', 'periods_at'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Account': ('trilemma.policy.limits', 'Account'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Limit': ('trilemma.policy.limits', 'LimitKind'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Denial': ('trilemma.policy.limits', 'Denial'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Span': ('trilemma.policy.limits', 'BudgetPeriod'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
