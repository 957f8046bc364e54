"""The load generator: it sends a workload to a server or a function, times each request, and stores the records.

One coordinator process decides what is sent, and worker processes send it and time it. Start reading at `bench.py`.

This is the path of `--rate`:

1. `workload/settings.py` declares it, as `TrafficSettings.rate`.
2. `plan.RunPlan` has `workload/builder.py` turn the settings into a `Traffic`. `Traffic.requests` yields planned
   requests, each with the time `due_s` at which it must be sent.
3. `bench.Benchmark` runs a `coordinator.Coordinator`, whose `distributor.Distributor` assigns the requests to workers a
   second before they are due.
4. In each worker, `worker.Pacer` releases a request at its `due_s`.
5. `http_worker.HttpCall` sends it and fills in its `Record`. The worker reports that to the coordinator, which appends
   it to the run's requests.jsonl.

To add a setting:

1. Declare a field in one of the structs of `settings.py` or `workload/settings.py`. Its flag, its TOML key, its Python
   keyword and its help follow from the field.
2. If it can change a run's figures, give its `Option` the argument `stored=True`. The run then stores it under
   `settings.options`, `compare` and `history` list it when it differs, and a sweep refuses to resume with another
   value. Text is stored only as a digest, so that no secret is. For a file, that is a digest of its name. A field of
   the request's body needs none of this, since the body is stored already.
3. Read it where it applies. A field of the body is added in `endpoint._merge_body_fields`. A worker gets only messages,
   so a setting that it acts on itself belongs in `EndpointSettings`, and is also a field of `messages.HttpCallOptions`.

The other modules:

- `settings`, `endpoint` and `credentials`: which server is measured, how it is called, and which keys it may get.
- `grading`: how the answers to a golden set are kept and scored.
- `messages`: what the coordinator and its workers send each other.
- `function_worker` and `cluster`: a worker that calls a Python function, and workers on a Ray cluster.
- `monitoring`, `engine_metrics` and `engine_info`: what is read from the server and this machine beside the load.
- `comparison`: a live comparison, in which several variants are measured in alternating blocks.
"""
