# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.dispatch.rejections import api_not_served as not_in_this_api  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.rejections import QUEUE_FULL as QUEUE_FULL  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.rejections import SHED as SHED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.rejections import BUDGET_SPENT as BUDGET_SPENT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.rejections import CAP_SPENT as CAP_SPENT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.rejections import HOLDER_DOWN as HOLDER_DOWN  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.rejections import UNPRICED as UNPRICED  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.dispatch.rejections import out_of_region as out_of_region  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'not_in_this_api': ('trilemma.gateway.dispatch.rejections', 'api_not_served'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'QUEUE_FULL': ('trilemma.gateway.dispatch.rejections', 'QUEUE_FULL'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SHED': ('trilemma.gateway.dispatch.rejections', 'SHED'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'BUDGET_SPENT': ('trilemma.gateway.dispatch.rejections', 'BUDGET_SPENT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CAP_SPENT': ('trilemma.gateway.dispatch.rejections', 'CAP_SPENT'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'HOLDER_DOWN': ('trilemma.gateway.dispatch.rejections', 'HOLDER_DOWN'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'UNPRICED': ('trilemma.gateway.dispatch.rejections', 'UNPRICED'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'out_of_region': ('trilemma.gateway.dispatch.rejections', 'out_of_region'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
