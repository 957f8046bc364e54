# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.table import RecordingGapCause as Cause  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.table import RecordingGap as Gap  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.gateway_runs import merge_recording_gaps as merged  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Cause': ('trilemma.records.table', 'RecordingGapCause'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Gap': ('trilemma.records.table', 'RecordingGap'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'merged': ('trilemma.records.gateway_runs', 'merge_recording_gaps'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
