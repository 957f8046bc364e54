# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.summary import Summary as Summary  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import build_view as part_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import summarise_view as summary_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import ThroughputRate as Rate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import summarise as summarise  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import RequestCounts as Requests  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import TokenSummary as Tokens  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.summary import ThroughputSummary as Throughput  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.generator import GeneratorHealth as GeneratorHealth  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Summary': ('trilemma.analysis.summary', 'Summary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'part_of': ('trilemma.analysis.summary', 'build_view'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'summary_of': ('trilemma.analysis.summary', 'summarise_view'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Rate': ('trilemma.analysis.summary', 'ThroughputRate'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'summarise': ('trilemma.analysis.summary', 'summarise'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Requests': ('trilemma.analysis.summary', 'RequestCounts'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Tokens': ('trilemma.analysis.summary', 'TokenSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Throughput': ('trilemma.analysis.summary', 'ThroughputSummary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'GeneratorHealth': ('trilemma.analysis.generator', 'GeneratorHealth'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
