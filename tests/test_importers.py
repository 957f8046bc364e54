# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from tests.analysis.importers.test_tools import DOCUMENTS as DOCUMENTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import PEERS as PEERS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import saved as saved  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import sglang as sglang  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import vllm as vllm  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import LLMPERF as LLMPERF  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import load as load  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_aiperfs_figures_stand_under_our_names as test_aiperfs_figures_stand_under_our_names  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_guidellms_inter_token_latency_is_our_tpot as test_guidellms_inter_token_latency_is_our_tpot  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_inference_perfs_gaps_are_read_only_if_they_are_tokens as test_inference_perfs_gaps_are_read_only_if_they_are_tokens  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_vllms_percentiles_stand_and_its_lists_give_the_verdict as test_vllms_percentiles_stand_and_its_lists_give_the_verdict  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_empty_replies_that_vllm_counts_as_instant_pass_nothing as test_empty_replies_that_vllm_counts_as_instant_pass_nothing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_a_summary_stays_a_summary as test_a_summary_stays_a_summary  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_llmperfs_requests_have_no_times_and_no_gaps as test_llmperfs_requests_have_no_times_and_no_gaps  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_several_runs_are_never_blended as test_several_runs_are_never_blended  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_imports_are_compared as test_imports_are_compared  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_a_twin_is_fitted_to_imported_summaries as test_a_twin_is_fitted_to_imported_summaries  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_a_damaged_or_unknown_file_says_what_was_expected as test_a_damaged_or_unknown_file_says_what_was_expected  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import places_in as places_in  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import ODD as ODD  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.analysis.importers.test_tools import test_any_odd_value_gives_a_report_or_a_message as test_any_odd_value_gives_a_report_or_a_message  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'DOCUMENTS': ('tests.analysis.importers.test_tools', 'DOCUMENTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PEERS': ('tests.analysis.importers.test_tools', 'PEERS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'saved': ('tests.analysis.importers.test_tools', 'saved'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'sglang': ('tests.analysis.importers.test_tools', 'sglang'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'vllm': ('tests.analysis.importers.test_tools', 'vllm'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LLMPERF': ('tests.analysis.importers.test_tools', 'LLMPERF'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'load': ('tests.analysis.importers.test_tools', 'load'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_aiperfs_figures_stand_under_our_names': ('tests.analysis.importers.test_tools', 'test_aiperfs_figures_stand_under_our_names'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_guidellms_inter_token_latency_is_our_tpot': ('tests.analysis.importers.test_tools', 'test_guidellms_inter_token_latency_is_our_tpot'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_inference_perfs_gaps_are_read_only_if_they_are_tokens': ('tests.analysis.importers.test_tools', 'test_inference_perfs_gaps_are_read_only_if_they_are_tokens'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_vllms_percentiles_stand_and_its_lists_give_the_verdict': ('tests.analysis.importers.test_tools', 'test_vllms_percentiles_stand_and_its_lists_give_the_verdict'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_empty_replies_that_vllm_counts_as_instant_pass_nothing': ('tests.analysis.importers.test_tools', 'test_empty_replies_that_vllm_counts_as_instant_pass_nothing'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_summary_stays_a_summary': ('tests.analysis.importers.test_tools', 'test_a_summary_stays_a_summary'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_llmperfs_requests_have_no_times_and_no_gaps': ('tests.analysis.importers.test_tools', 'test_llmperfs_requests_have_no_times_and_no_gaps'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_several_runs_are_never_blended': ('tests.analysis.importers.test_tools', 'test_several_runs_are_never_blended'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_imports_are_compared': ('tests.analysis.importers.test_tools', 'test_imports_are_compared'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_twin_is_fitted_to_imported_summaries': ('tests.analysis.importers.test_tools', 'test_a_twin_is_fitted_to_imported_summaries'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_damaged_or_unknown_file_says_what_was_expected': ('tests.analysis.importers.test_tools', 'test_a_damaged_or_unknown_file_says_what_was_expected'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'places_in': ('tests.analysis.importers.test_tools', 'places_in'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'ODD': ('tests.analysis.importers.test_tools', 'ODD'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_any_odd_value_gives_a_report_or_a_message': ('tests.analysis.importers.test_tools', 'test_any_odd_value_gives_a_report_or_a_message'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
