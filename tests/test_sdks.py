# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from tests.protocols.test_sdks import AWS_ID as AWS_ID  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.protocols.test_sdks import KEY as KEY  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.protocols.test_sdks import no_cloud as no_cloud  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.protocols.test_sdks import use_a_service_account as use_a_service_account  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'AWS_ID': ('tests.protocols.test_sdks', 'AWS_ID'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'KEY': ('tests.protocols.test_sdks', 'KEY'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'no_cloud': ('tests.protocols.test_sdks', 'no_cloud'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'use_a_service_account': ('tests.protocols.test_sdks', 'use_a_service_account'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
