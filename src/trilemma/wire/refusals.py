# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.protocols.failures import status_to_failure as failure_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import describe_http_error as describe  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import retry_after_s as retry_after_s  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import DEGRADED_HEADER as DEGRADED_HEADER  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import SIMULATED_HEADER as SIMULATED_HEADER  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import SHED_HEADER as SHED_HEADER  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import rate_limit_headers as limit_headers  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.protocols.failures import may_retry as may_retry  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'failure_of': ('trilemma.protocols.failures', 'status_to_failure'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'describe': ('trilemma.protocols.failures', 'describe_http_error'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'retry_after_s': ('trilemma.protocols.failures', 'retry_after_s'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'DEGRADED_HEADER': ('trilemma.protocols.failures', 'DEGRADED_HEADER'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SIMULATED_HEADER': ('trilemma.protocols.failures', 'SIMULATED_HEADER'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SHED_HEADER': ('trilemma.protocols.failures', 'SHED_HEADER'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'limit_headers': ('trilemma.protocols.failures', 'rate_limit_headers'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'may_retry': ('trilemma.protocols.failures', 'may_retry'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
