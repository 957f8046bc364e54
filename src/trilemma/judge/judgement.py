# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.analysis.verdict import Judgement as Judgement  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import Verdict as Verdict  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import undecided_judgement as unjudged  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import decide_exit_code as exit_code_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.analysis.verdict import overall_verdict as overall  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Judgement': ('trilemma.analysis.verdict', 'Judgement'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Verdict': ('trilemma.analysis.verdict', 'Verdict'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'unjudged': ('trilemma.analysis.verdict', 'undecided_judgement'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'exit_code_of': ('trilemma.analysis.verdict', 'decide_exit_code'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'overall': ('trilemma.analysis.verdict', 'overall_verdict'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
