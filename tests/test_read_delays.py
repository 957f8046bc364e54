# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from tests.gateway.proxy.test_read_delays import stalled as stalled  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import pytestmark as pytestmark  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import STALL_S as STALL_S  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import LEAST_MS as LEAST_MS  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import body_of as body_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import record_of as record_of  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import secure_gateway as secure_gateway  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_the_wait_to_be_accepted_is_in_the_record as test_the_wait_to_be_accepted_is_in_the_record  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_the_wait_to_be_read_on_a_kept_connection_is_in_the_record as test_the_wait_to_be_read_on_a_kept_connection_is_in_the_record  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_the_wait_of_a_body_that_filled_the_window_is_in_the_record as test_the_wait_of_a_body_that_filled_the_window_is_in_the_record  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_the_wait_for_a_tls_handshake_is_in_the_record as test_the_wait_for_a_tls_handshake_is_in_the_record  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_the_wait_of_a_websocket_message_is_in_the_record as test_the_wait_of_a_websocket_message_is_in_the_record  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_an_idle_connection_and_a_slow_upload_are_the_clients_time as test_an_idle_connection_and_a_slow_upload_are_the_clients_time  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_the_wait_comes_off_the_time_in_the_queue as test_the_wait_comes_off_the_time_in_the_queue  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_requests_that_are_read_too_late_are_shed_and_recorded as test_requests_that_are_read_too_late_are_shed_and_recorded  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_connections_that_have_waited_are_accepted_several_in_a_turn as test_connections_that_have_waited_are_accepted_several_in_a_turn  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_a_failed_tls_handshake_ends_only_its_own_connection as test_a_failed_tls_handshake_ends_only_its_own_connection  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from tests.gateway.proxy.test_read_delays import test_a_worker_that_ran_out_of_files_accepts_again as test_a_worker_that_ran_out_of_files_accepts_again  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'stalled': ('tests.gateway.proxy.test_read_delays', 'stalled'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'pytestmark': ('tests.gateway.proxy.test_read_delays', 'pytestmark'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'STALL_S': ('tests.gateway.proxy.test_read_delays', 'STALL_S'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'LEAST_MS': ('tests.gateway.proxy.test_read_delays', 'LEAST_MS'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'body_of': ('tests.gateway.proxy.test_read_delays', 'body_of'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'record_of': ('tests.gateway.proxy.test_read_delays', 'record_of'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'secure_gateway': ('tests.gateway.proxy.test_read_delays', 'secure_gateway'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_wait_to_be_accepted_is_in_the_record': ('tests.gateway.proxy.test_read_delays', 'test_the_wait_to_be_accepted_is_in_the_record'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_wait_to_be_read_on_a_kept_connection_is_in_the_record': ('tests.gateway.proxy.test_read_delays', 'test_the_wait_to_be_read_on_a_kept_connection_is_in_the_record'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_wait_of_a_body_that_filled_the_window_is_in_the_record': ('tests.gateway.proxy.test_read_delays', 'test_the_wait_of_a_body_that_filled_the_window_is_in_the_record'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_wait_for_a_tls_handshake_is_in_the_record': ('tests.gateway.proxy.test_read_delays', 'test_the_wait_for_a_tls_handshake_is_in_the_record'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_wait_of_a_websocket_message_is_in_the_record': ('tests.gateway.proxy.test_read_delays', 'test_the_wait_of_a_websocket_message_is_in_the_record'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_an_idle_connection_and_a_slow_upload_are_the_clients_time': ('tests.gateway.proxy.test_read_delays', 'test_an_idle_connection_and_a_slow_upload_are_the_clients_time'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_the_wait_comes_off_the_time_in_the_queue': ('tests.gateway.proxy.test_read_delays', 'test_the_wait_comes_off_the_time_in_the_queue'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_requests_that_are_read_too_late_are_shed_and_recorded': ('tests.gateway.proxy.test_read_delays', 'test_requests_that_are_read_too_late_are_shed_and_recorded'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_connections_that_have_waited_are_accepted_several_in_a_turn': ('tests.gateway.proxy.test_read_delays', 'test_connections_that_have_waited_are_accepted_several_in_a_turn'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_failed_tls_handshake_ends_only_its_own_connection': ('tests.gateway.proxy.test_read_delays', 'test_a_failed_tls_handshake_ends_only_its_own_connection'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'test_a_worker_that_ran_out_of_files_accepts_again': ('tests.gateway.proxy.test_read_delays', 'test_a_worker_that_ran_out_of_files_accepts_again'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
# ruff: noqa
