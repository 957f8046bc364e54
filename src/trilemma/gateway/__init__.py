"""The gateway behind `trilemma serve`: it admits, routes, relays and records requests to model backends.

Workers (`proxy/`) move the bytes. One dispatcher (`dispatch/`) makes every decision, without I/O. The two talk only
through `messages.py`. `supervisor.py` starts them, passes their messages, reloads the settings and drains.
`settings.py` declares the TOML file, `resolve.py` turns it into the `setup.py` that all parts read, and `startup.py`
loads both.

One request takes this path:

1. `net/sockets.py` accepts the connection, and `net/server.py` parses the request.
2. `proxy/routes.py`: `Router.check_headers` checks the route and the API key before the body is read, and
   `Router.handle` makes a `ProxyRequest` once it is.
3. `proxy/request.py`: `ProxyRequest.start` checks the body (`proxy/bodies.py`) and the stored ids that it names
   (`isolation.py`), and sends an `AdmissionRequest`.
4. `Supervisor._receive` passes that to `Dispatcher.receive` (`dispatch/dispatcher.py`), which applies the tenant's
   limits and budgets, and queues the request if it must (`policy/admission.py`). Its answer, a `SlotGrant` for a
   backend or an `AdmissionDenied`, goes through `GatewayWorker.receive` to `ProxyRequest.on_decision`.
5. `ProxyRequest._start_attempt` builds the request for that backend (`proxy/outbound.py`), and an `Attempt`
   (`proxy/attempt.py`) sends it on a pooled connection (`upstream.py`).
6. Each token goes from `UpstreamConnection.data_received` through `Attempt.on_response`, a relay and
   `ProxyRequest.on_output` to `HttpRequest.write`. If the attempt fails before any output, the request sends
   `AttemptFailed`, and goes back to step 4.
7. `ProxyRequest.on_complete` sends `RequestFinished`, which frees the slot, and then writes the last bytes.
8. `Dispatcher._finish` prices the request's record, and `observer.py` takes it to the run folder (`recorder.py`), to
   `metrics.py` and to the spans.
   The observer queues records, and handles them in small batches after their replies.

A request to an assistant becomes an `AssistantRequest` (`proxy/assistant.py`) in step 2. Each of its calls to a model
takes steps 3 to 8.

Records, metrics and `status_page.py` share an event loop with streams, so their long work is done in slices, on a
thread or in another process. `settings.py` explains how to add a setting, and `metrics.py` a metric.
"""
