# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.gateway.messages import BAD_KEY as BAD_KEY  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.messages import Problem as Problem  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.messages import no_such_model as no_such_model  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.messages import overloaded as overloaded  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.messages import ProblemError as ProblemError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.messages import invalid_request as invalid  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.net.server import too_large as too_large  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.messages import SHUTTING_DOWN as STOPPING  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.gateway.messages import INTERNAL_ERROR as OUR_FAULT  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'BAD_KEY': ('trilemma.gateway.messages', 'BAD_KEY'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Problem': ('trilemma.gateway.messages', 'Problem'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'no_such_model': ('trilemma.gateway.messages', 'no_such_model'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'overloaded': ('trilemma.gateway.messages', 'overloaded'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ProblemError': ('trilemma.gateway.messages', 'ProblemError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'invalid': ('trilemma.gateway.messages', 'invalid_request'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'too_large': ('trilemma.net.server', 'too_large'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STOPPING': ('trilemma.gateway.messages', 'SHUTTING_DOWN'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OUR_FAULT': ('trilemma.gateway.messages', 'INTERNAL_ERROR'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
