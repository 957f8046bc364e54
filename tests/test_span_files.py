# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from tests.traces.test_sources import FORMATS as FORMATS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import TURN as TURN  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import USAGE as USAGE  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import PRICES as PRICES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import TIMES as TIMES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import by_the_sdk as by_the_sdk  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import protobuf as protobuf  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import tempo as tempo  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import jaeger as jaeger  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import langfuse as langfuse  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import in_bulk as in_bulk  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_every_format_gives_the_same_answer as test_every_format_gives_the_same_answer  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import chain as chain  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import FAULTS as FAULTS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_fault_is_mended_counted_and_reported as test_a_fault_is_mended_counted_and_reported  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_work_after_the_reply_can_be_counted as test_work_after_the_reply_can_be_counted  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_trace_with_an_unfinished_root_is_left_out as test_a_trace_with_an_unfinished_root_is_left_out  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_ids_in_names_make_no_stages_and_attributes_tell_types_apart as test_ids_in_names_make_no_stages_and_attributes_tell_types_apart  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_cut_off_end_is_left_out as test_a_cut_off_end_is_left_out  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_file_that_is_no_trace_is_named as test_a_file_that_is_no_trace_is_named  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_run_joins_the_spans_of_an_app_with_the_real_sdk as test_a_run_joins_the_spans_of_an_app_with_the_real_sdk  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_each_request_is_a_trace_that_exported_spans_join as test_each_request_is_a_trace_that_exported_spans_join  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_server_timing_is_kept_and_explained_without_a_formula as test_server_timing_is_kept_and_explained_without_a_formula  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_the_receiver_takes_gzipped_json_and_tells_of_what_it_cannot as test_the_receiver_takes_gzipped_json_and_tells_of_what_it_cannot  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_worker_whose_clock_is_ahead_stays_on_the_path as test_a_worker_whose_clock_is_ahead_stays_on_the_path  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_langfuse_trace_without_one_root_keeps_its_name_and_its_failure as test_a_langfuse_trace_without_one_root_keeps_its_name_and_its_failure  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.traces.test_sources import test_a_collectors_folder_is_read_while_it_is_written as test_a_collectors_folder_is_read_while_it_is_written  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'FORMATS': ('tests.traces.test_sources', 'FORMATS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TURN': ('tests.traces.test_sources', 'TURN'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'USAGE': ('tests.traces.test_sources', 'USAGE'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'PRICES': ('tests.traces.test_sources', 'PRICES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'TIMES': ('tests.traces.test_sources', 'TIMES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'by_the_sdk': ('tests.traces.test_sources', 'by_the_sdk'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'protobuf': ('tests.traces.test_sources', 'protobuf'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'tempo': ('tests.traces.test_sources', 'tempo'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'jaeger': ('tests.traces.test_sources', 'jaeger'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'langfuse': ('tests.traces.test_sources', 'langfuse'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'in_bulk': ('tests.traces.test_sources', 'in_bulk'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_every_format_gives_the_same_answer': ('tests.traces.test_sources', 'test_every_format_gives_the_same_answer'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'chain': ('tests.traces.test_sources', 'chain'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'FAULTS': ('tests.traces.test_sources', 'FAULTS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_fault_is_mended_counted_and_reported': ('tests.traces.test_sources', 'test_a_fault_is_mended_counted_and_reported'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_work_after_the_reply_can_be_counted': ('tests.traces.test_sources', 'test_work_after_the_reply_can_be_counted'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_trace_with_an_unfinished_root_is_left_out': ('tests.traces.test_sources', 'test_a_trace_with_an_unfinished_root_is_left_out'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_ids_in_names_make_no_stages_and_attributes_tell_types_apart': ('tests.traces.test_sources', 'test_ids_in_names_make_no_stages_and_attributes_tell_types_apart'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_cut_off_end_is_left_out': ('tests.traces.test_sources', 'test_a_cut_off_end_is_left_out'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_file_that_is_no_trace_is_named': ('tests.traces.test_sources', 'test_a_file_that_is_no_trace_is_named'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_run_joins_the_spans_of_an_app_with_the_real_sdk': ('tests.traces.test_sources', 'test_a_run_joins_the_spans_of_an_app_with_the_real_sdk'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_each_request_is_a_trace_that_exported_spans_join': ('tests.traces.test_sources', 'test_each_request_is_a_trace_that_exported_spans_join'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_server_timing_is_kept_and_explained_without_a_formula': ('tests.traces.test_sources', 'test_server_timing_is_kept_and_explained_without_a_formula'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_receiver_takes_gzipped_json_and_tells_of_what_it_cannot': ('tests.traces.test_sources', 'test_the_receiver_takes_gzipped_json_and_tells_of_what_it_cannot'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_worker_whose_clock_is_ahead_stays_on_the_path': ('tests.traces.test_sources', 'test_a_worker_whose_clock_is_ahead_stays_on_the_path'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_langfuse_trace_without_one_root_keeps_its_name_and_its_failure': ('tests.traces.test_sources', 'test_a_langfuse_trace_without_one_root_keeps_its_name_and_its_failure'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_collectors_folder_is_read_while_it_is_written': ('tests.traces.test_sources', 'test_a_collectors_folder_is_read_while_it_is_written'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
