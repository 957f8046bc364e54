# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.request import ANSWER_PURPOSE as ANSWER  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import SCORING_PURPOSE as SCORING  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import CallUsage as Use  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import ModelCallError as CallError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import CallResult as Ending  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import ModelCall as ModelCall  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import ReplyWriter as Outlet  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import AssistantOverloadedError as OverloadedError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import StageError as StageError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import AssistantHost as Host  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.request import BlockedError as BlockedError  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'ANSWER': ('trilemma.assistant.request', 'ANSWER_PURPOSE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'SCORING': ('trilemma.assistant.request', 'SCORING_PURPOSE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Use': ('trilemma.assistant.request', 'CallUsage'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CallError': ('trilemma.assistant.request', 'ModelCallError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Ending': ('trilemma.assistant.request', 'CallResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ModelCall': ('trilemma.assistant.request', 'ModelCall'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Outlet': ('trilemma.assistant.request', 'ReplyWriter'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OverloadedError': ('trilemma.assistant.request', 'AssistantOverloadedError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'StageError': ('trilemma.assistant.request', 'StageError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Host': ('trilemma.assistant.request', 'AssistantHost'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'BlockedError': ('trilemma.assistant.request', 'BlockedError'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
