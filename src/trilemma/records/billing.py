# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.records.record import NO_BILLING as NO_BILLING  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import Billing as Billing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import normalize_tier as tier_name  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import INPUT_IMAGE as INPUT_IMAGE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import OUTPUT_IMAGE as OUTPUT_IMAGE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import INPUT_AUDIO as INPUT_AUDIO  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import OUTPUT_AUDIO as OUTPUT_AUDIO  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import CACHED_AUDIO as CACHED_AUDIO  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import WEB_SEARCHES as WEB_SEARCHES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import CACHE_WRITE_1H as CACHE_WRITE_1H  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import requested_tier as tier_asked_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import merge_billings as merged  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import STANDARD_TIER as STANDARD  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import INPUT_VIDEO as INPUT_VIDEO  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import CACHED_IMAGE as CACHED_IMAGE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import CACHED_VIDEO as CACHED_VIDEO  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import OUTPUT_VIDEO as OUTPUT_VIDEO  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import CITATION_TOKENS as CITATION_TOKENS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import FILE_SEARCHES as FILE_SEARCHES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import REGION_PREFIX as REGION_PREFIX  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import BilledIteration as Iteration  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import CACHE_WRITE_12H as CACHE_WRITE_12H  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import sanitize_name as plain_name  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.records.record import CODE_EXECUTIONS as CODE_EXECUTIONS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'NO_BILLING': ('trilemma.records.record', 'NO_BILLING'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Billing': ('trilemma.records.record', 'Billing'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'tier_name': ('trilemma.records.record', 'normalize_tier'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'INPUT_IMAGE': ('trilemma.records.record', 'INPUT_IMAGE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OUTPUT_IMAGE': ('trilemma.records.record', 'OUTPUT_IMAGE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'INPUT_AUDIO': ('trilemma.records.record', 'INPUT_AUDIO'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OUTPUT_AUDIO': ('trilemma.records.record', 'OUTPUT_AUDIO'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CACHED_AUDIO': ('trilemma.records.record', 'CACHED_AUDIO'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'WEB_SEARCHES': ('trilemma.records.record', 'WEB_SEARCHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CACHE_WRITE_1H': ('trilemma.records.record', 'CACHE_WRITE_1H'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'tier_asked_in': ('trilemma.records.record', 'requested_tier'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'merged': ('trilemma.records.record', 'merge_billings'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STANDARD': ('trilemma.records.record', 'STANDARD_TIER'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'INPUT_VIDEO': ('trilemma.records.record', 'INPUT_VIDEO'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CACHED_IMAGE': ('trilemma.records.record', 'CACHED_IMAGE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CACHED_VIDEO': ('trilemma.records.record', 'CACHED_VIDEO'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'OUTPUT_VIDEO': ('trilemma.records.record', 'OUTPUT_VIDEO'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CITATION_TOKENS': ('trilemma.records.record', 'CITATION_TOKENS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'FILE_SEARCHES': ('trilemma.records.record', 'FILE_SEARCHES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'REGION_PREFIX': ('trilemma.records.record', 'REGION_PREFIX'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Iteration': ('trilemma.records.record', 'BilledIteration'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CACHE_WRITE_12H': ('trilemma.records.record', 'CACHE_WRITE_12H'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'plain_name': ('trilemma.records.record', 'sanitize_name'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'CODE_EXECUTIONS': ('trilemma.records.record', 'CODE_EXECUTIONS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
