# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from tests.contract.test_stored_formats import SAMPLES as SAMPLES  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import RECORDS as RECORDS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import MANIFEST as MANIFEST  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import stored as stored  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_the_python_api_is_this_list as test_the_python_api_is_this_list  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_version_1_run_opens_whole as test_a_version_1_run_opens_whole  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_version_1_config_opens_whole as test_a_version_1_config_opens_whole  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_torn_last_line_is_left_out_and_noticed as test_a_torn_last_line_is_left_out_and_noticed  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_damaged_run_names_the_place as test_a_damaged_run_names_the_place  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_worker_and_the_help_load_nothing_heavy as test_a_worker_and_the_help_load_nothing_heavy  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_version_1_run_with_segments_tasks_and_a_shape_opens_whole as test_a_version_1_run_with_segments_tasks_and_a_shape_opens_whole  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_version_1_config_with_segments_opens_whole as test_a_version_1_config_with_segments_opens_whole  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_version_1_config_with_a_bill_and_variants_opens_whole as test_a_version_1_config_with_a_bill_and_variants_opens_whole  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_version_1_comparison_opens_whole as test_a_version_1_comparison_opens_whole  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.contract.test_stored_formats import test_a_version_1_evidence_pack_verifies as test_a_version_1_evidence_pack_verifies  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SAMPLES': ('tests.contract.test_stored_formats', 'SAMPLES'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'RECORDS': ('tests.contract.test_stored_formats', 'RECORDS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'MANIFEST': ('tests.contract.test_stored_formats', 'MANIFEST'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'stored': ('tests.contract.test_stored_formats', 'stored'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_python_api_is_this_list': ('tests.contract.test_stored_formats', 'test_the_python_api_is_this_list'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_version_1_run_opens_whole': ('tests.contract.test_stored_formats', 'test_a_version_1_run_opens_whole'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_version_1_config_opens_whole': ('tests.contract.test_stored_formats', 'test_a_version_1_config_opens_whole'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_torn_last_line_is_left_out_and_noticed': ('tests.contract.test_stored_formats', 'test_a_torn_last_line_is_left_out_and_noticed'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_damaged_run_names_the_place': ('tests.contract.test_stored_formats', 'test_a_damaged_run_names_the_place'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_worker_and_the_help_load_nothing_heavy': ('tests.contract.test_stored_formats', 'test_a_worker_and_the_help_load_nothing_heavy'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_version_1_run_with_segments_tasks_and_a_shape_opens_whole': ('tests.contract.test_stored_formats', 'test_a_version_1_run_with_segments_tasks_and_a_shape_opens_whole'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_version_1_config_with_segments_opens_whole': ('tests.contract.test_stored_formats', 'test_a_version_1_config_with_segments_opens_whole'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_version_1_config_with_a_bill_and_variants_opens_whole': ('tests.contract.test_stored_formats', 'test_a_version_1_config_with_a_bill_and_variants_opens_whole'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_version_1_comparison_opens_whole': ('tests.contract.test_stored_formats', 'test_a_version_1_comparison_opens_whole'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_version_1_evidence_pack_verifies': ('tests.contract.test_stored_formats', 'test_a_version_1_evidence_pack_verifies'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
