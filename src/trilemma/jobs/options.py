"""Every setting of a run, once. Flags, trilemma.toml, its commented template and --help all come from this table."""

from collections.abc import Collection
from functools import partial

from trilemma import units
from trilemma.explain.asks import UNTIL, StageTimes, with_its_metric
from trilemma.explain.formula import parse_formula
from trilemma.jobs import money_values, values
from trilemma.jobs.extra_prices import parse_tier_factor, parse_usage_price
from trilemma.jobs.extras import parse_fields, parse_header
from trilemma.jobs.option import Option, parse_delay, parse_hourly, parse_request_rate, parse_span
from trilemma.jobs.plan_options import OF_A_POOL, OF_A_SEGMENT, OF_A_TIER, OF_REPLICAS, PLAN_OPTIONS
from trilemma.jobs.presets import PRESETS
from trilemma.jobs.values import Shape, count_within, one_of, parse_name, parse_path, parse_switch, within
from trilemma.judge.declared import Declared
from trilemma.judge.targets import Target
from trilemma.net.url import Url
from trilemma.policy.balancing import MOST_REPLICAS, Balancer
from trilemma.records.disclosure import EXECUTOR
from trilemma.wire.apis import APIS
from trilemma.wire.template import ReplyPath
from trilemma.workload.arrivals import Arrival
from trilemma.workload.lengths import Lengths, Pause
from trilemma.workload.rate_names import parse_rate_unit
from trilemma.workload.shapes import AskedBurst, parse_stages
from trilemma.workload.trace_layout import SECONDS_IN, parse_columns

_price = within(units.parse_usd, 0, 1e9, "dollars per million tokens")
_spend = within(units.parse_usd, 1e-12, 1e12, "an amount above 0")
_size = within(units.parse_bytes, 1000, 10**10, "a size from 1kB to 10GB")
_speed = within(units.parse_factor, 1e-3, 1e6, "a factor from 0.001 to 1M")
_prefix = within(units.parse_share, 0, 0.99, "a share from 0% to 99%")
_scrapes = within(units.parse_seconds, 0.1, 3600, "a time from 100ms to 1h")
_weight = within(units.parse_factor, 0, 1e4, "a weight from 0 to 10k")
_unit = within(partial(units.parse_rate, unit_required=True), 1e-3, 1e12, "tokens a minute above 0, such as 3400/min")
_amount = within(units.parse_number, 1e-9, 1e15, "a number above 0")
_pue = within(units.parse_number, 1, 10, "a factor from 1 to 10")
_some = within(units.parse_share, 1e-6, 1, "a share above 0%, up to 100%")
_CHECKS = ("exact", "contains", "regex", "number", "schema", "judge")
_MANY, _SWITCH = Shape.MANY, Shape.SWITCH

# fmt: off
OPTIONS = (
    Option("", "targets", "TARGET", Target.parse, "a limit to judge, such as 'ttft.p95<1.5s', or "
           "'rag:ttft.p95<3s' for one segment; may be repeated", example='["ttft.p95<1.5s", "errors<1%"]', shape=_MANY),
    Option("", "preset", "NAME", one_of(*PRESETS), f"a first set of targets, which your own replace one by one: "
           f"{', '.join(PRESETS)}", example='"reference"'),
    Option("", "margin", "SHARE", _some, "a pass by less than this share of its limit is shown as close",
           example='"10%"'),
    Option("", "declared", "'FIGURE=VALUE from SOURCE'", Declared.parse, "a figure that was measured elsewhere, for "
           "its target; may be repeated", example='["autoscale.lag=25s from the drill in May"]', shape=_MANY),

    Option("endpoint", "url", "URL", Url.parse, "the server; it may end at the host, at /v1 or at the full route",
           example='"http://localhost:8000"'),
    Option("endpoint", "api", "API", one_of(*APIS), f"{', '.join(APIS)} (default: by the URL, else chat)",
           example='"chat"'),
    Option("endpoint", "model", "NAME", parse_name, "the model (default: the one that the server lists)",
           example='"my-model"'),
    Option("endpoint", "stream", "", parse_switch, "ask for streamed replies", "true", shape=_SWITCH),
    Option("endpoint", "api_key_env", "VARIABLE", str, "the environment variable with the key (default: "
           "TRILEMMA_API_KEY; for a provider's own host also its usual one)", example='"MY_API_KEY"'),
    Option("endpoint", "headers", "'NAME: VALUE'", parse_header, "an extra header; ${VARIABLE} is read from the "
           "environment; may be repeated", example='{ x-team = "search" }', shape=_MANY),
    Option("endpoint", "body", "FIELD=VALUE", parse_fields, "an extra body field, or a JSON object of them; null takes "
           "a field out; may be repeated", example="{ temperature = 0 }", shape=_MANY),
    Option("endpoint", "ignore_eos", "", parse_switch, "ask the model to write on to the length limit; strict APIs "
           "refuse this", "false", shape=_SWITCH),
    Option("endpoint", "length_field", "FIELD", parse_name, "the body field that limits output (default: the API's "
           "own; max_completion_tokens for OpenAI and Azure)", example='"max_tokens"'),
    Option("endpoint", "ca", "FILE", parse_path, "trust these PEM certificates in place of the system's",
           example='"ca.pem"'),
    Option("endpoint", "timeout", "TIME", parse_span, "the limit for a whole request", "600s"),
    Option("endpoint", "retries", "N", count_within(0, 100), "retries of a request that fails before any output; they "
           "count in its latency", "0"),
    Option("endpoint", "max_reply", "SIZE", _size, "a larger reply is cut, and fails", "64MB"),

    Option("template", "request_template", "JSON", values.parse_template, "the request body of any other service, or "
           "a file that holds it, with {{prompt}} in a string", example='{ question = "{{prompt}}" }'),
    Option("template", "reply_text", "PATH", ReplyPath.parse, "where the output is, in the reply or in each event",
           example='"choices[0].text"'),
    Option("template", "reply_when", "PATH=VALUE", ReplyPath.parse_condition, "only such events hold output; @event "
           "is an event's name", example='"type=token"'),
    Option("template", "reply_done", "PATH=VALUE", ReplyPath.parse_condition, "what marks the end, so that a cut "
           "stream fails", example='"done=true"'),
    Option("template", "reply_error", "PATH=VALUE", ReplyPath.parse_condition, "what marks an error (default: a "
           "field called error)", example='"status=failed"'),
    Option("template", "reply_input_tokens", "PATH", ReplyPath.parse, "the count of input tokens",
           example='"usage.input"'),
    Option("template", "reply_output_tokens", "PATH", ReplyPath.parse, "the count of output tokens",
           example='"usage.output"'),

    Option("traffic", "rate", "R", parse_request_rate, "open loop: requests a second, whatever the server does",
           example="20"),
    Option("traffic", "arrival", "PATTERN", Arrival.parse, "with a rate: poisson, constant or gamma:CV", "poisson"),
    Option("traffic", "stages", "STAGES", parse_stages, "open loop of steps and ramps, such as '10 for 30s, 10..50 "
           "for 2m'", example='["10 for 30s", "10..50 for 2m"]'),
    Option("traffic", "burst", "BURST", AskedBurst.parse, "multiply the rate for a while, such as '10x for 60s' or "
           "'10x for 60s at 30s'; may be repeated", example='"10x for 60s"', shape=_MANY),
    Option("traffic", "max_in_flight", "N", count_within(1, 10**6), "open loop: hold requests back above this "
           "many; the wait counts in latency", example="100"),
    Option("traffic", "concurrency", "N", count_within(1, 10**6), "closed loop: this many requests at a time "
           "(default without a rate: 1)", example="8"),
    Option("traffic", "duration", "TIME", parse_span, "measure for this long (default: until the targets are "
           "decided, else 60s; all of a trace, stages or burst)", example='"60s"'),
    Option("traffic", "requests", "N", count_within(1, 10**9), "or this many requests, or tasks", example="1000"),
    Option("traffic", "warmup", "TIME", parse_delay, "load before measuring; 0 for none (default: until the server "
           "is steady if the run sizes itself, else a sixth of the window)", example='"10s"'),
    Option("traffic", "input_tokens", "N", Lengths.parse, "prompt length: a count, a range such as 100..300, or "
           "lognormal:MEAN:SD or normal:MEAN:SD (default: 200, or the prompt's own)", example="200"),
    Option("traffic", "output_tokens", "N", Lengths.parse, "reply length limit, likewise (default: 100, or the "
           "prompt's own)", example="100"),
    Option("traffic", "batch_size", "N", count_within(1, 100_000), "texts in each request, for embeddings, a template "
           "or a function", example="32"),
    Option("traffic", "shared_prefix", "SHARE", _prefix, "open every prompt with the same text, for this share of its "
           "length", example='"50%"'),
    Option("traffic", "tokenizer", "FILE", parse_name, "a tokenizer.json, its folder, or hf:NAME to download it; it "
           "makes lengths exact", example='"tokenizer.json"'),
    Option("traffic", "prompts", "FILE", parse_path, "your own prompts: text, CSV, JSON Lines, ShareGPT or a batch "
           "file", example='"prompts.jsonl"'),
    Option("traffic", "prompt_column", "NAME", parse_name, "the column or key that holds them (default: prompt, "
           "messages, or another usual name)", example='"question"'),
    Option("traffic", "shuffle", "", parse_switch, "send them in a random order", "false", shape=_SWITCH),
    Option("traffic", "salt_prompts", "", parse_switch, "open each with eight words of its own, so that none is "
           "answered from a cache", "false", shape=_SWITCH),
    Option("traffic", "tenant", "NAME", values.parse_segment_name, "whose traffic this is; give each segment its own "
           "for a bill by tenant", example='"acme"'),
    Option("traffic", "seed", "N", units.parse_count, "fixes arrivals and lengths", "0"),

    Option("trace", "trace", "FILE", parse_path, "open loop: replay the times and lengths in a CSV or JSON file, "
           "or follow a dashboard's rates over time", example='"trace.csv"'),
    Option("trace", "speed", "X", _speed, "replay it this many times as fast", "1"),
    Option("trace", "trace_columns", "ROLE=NAME,...", parse_columns, "its columns for time, date, input, output, "
           "segment, blocks and rate (default: Azure's, Mooncake's, BurstGPT's or the usual ones)",
           example='{ time = "ts" }'),
    Option("trace", "trace_time_unit", "UNIT", one_of(*SECONDS_IN), "s, ms, us, ns, min, h or d, for times that "
           "are numbers, if the file does not show it", example='"ms"'),
    Option("trace", "trace_rate_unit", "UNIT", parse_rate_unit, "what a table of rates holds: requests per s, min or "
           "a time such as 5m, each row's count (interval), or a running total (total)", example='"min"'),
    Option("trace", "trace_block_tokens", "N", count_within(1, 10**6), "the length of a prefix block", "512"),
    Option("trace", "date_order", "ORDER", one_of("day-first", "month-first"), "day-first or month-first, if its dates "
           "could be either", example='"day-first"'),
    Option("trace", "decimal", "MARK", one_of("point", "comma"), "point or comma, if the numbers of a trace or a "
           "golden set could have either", example='"comma"'),

    Option("tasks", "turns", "N", values.parse_turns, "make each arrival a conversation of this many turns, a range, "
           "or all that were recorded", example="4"),
    Option("tasks", "think_time", "TIME", Pause.parse, "the pause between turns, or a range such as 2s..10s", "0"),
    Option("tasks", "calls", "N,N,...", values.parse_calls, "make each turn an agent's steps: 1,4,1 is one call, then "
           "four at once, then one", example="[1, 4, 1]"),
    Option("tasks", "tool_time", "TIME", Pause.parse, "the pause between steps, or a range", "0"),
    Option("tasks", "tool_tokens", "N", Lengths.parse, "the tool result that each later call adds", "100"),

    Option("golden", "golden", "FILE", parse_path, "prompts with what a right answer is; they are sent in place of "
           "--prompts, and scored after the load", example='"golden.jsonl"'),
    Option("golden", "golden_check", "CHECK", one_of(*_CHECKS), f"how a row's expected is used: {', '.join(_CHECKS)} "
           "(default: by --judge or --scorer if given, else exact)", example='"number"'),
    Option("golden", "golden_ignore_case", "", parse_switch, "in exact, contains and regex", "false", shape=_SWITCH),
    Option("golden", "scorer", "FILE.py:FUNCTION", parse_name, "a function of the answer and its row, which gives "
           "True, False or 0 to 1", example='"checks.py:score"'),
    Option("golden", "judge", "URL", Url.parse, "a model that grades answers by their rubrics",
           example='"http://judge.internal:8000"'),
    Option("golden", "judge_model", "NAME", parse_name, "that model (default: the one that its server lists)",
           example='"my-judge"'),
    Option("golden", "judge_key_env", "VARIABLE", str, "the variable with its key (default: TRILEMMA_JUDGE_API_KEY; "
           "for a provider's own host also its usual one)", example='"MY_JUDGE_KEY"'),
    Option("golden", "judge_limit", "N", count_within(1, 10**6), "the most answers that it is asked about", "1000"),

    Option("prices", "price_input", "USD", _price, "per million input tokens (default: a known provider's list price)",
           example="3"),
    Option("prices", "price_output", "USD", _price, "per million output tokens", example="15"),
    Option("prices", "price_cached", "USD", _price, "per million cached input tokens (default: the input price)",
           example="0.3"),
    Option("prices", "price_cache_write", "USD", _price, "per million input tokens written to a cache (default: the "
           "input price)", example="3.75"),
    Option("prices", "price_reasoning", "USD", _price, "per million reasoning tokens (default: the output price)",
           example="15"),
    Option("prices", "price_above", "'N input=USD output=USD'", money_values.parse_tier, "the prices of a whole "
           "request with over N input tokens; may be repeated", example='["200k input=6 output=22.5"]', shape=_MANY),
    Option("prices", "price_provider", "NAME", parse_name, "or use this provider's list prices, whatever the URL",
           example='"openai"'),
    Option("prices", "price_model", "NAME", parse_name, "those of this model (default: the one that is called)",
           example='"gpt-4o-mini"'),
    Option("prices", "price_tier", "TIER", one_of("batch", "flex", "priority", "default"), "those of batch, flex or "
           "priority (default: the tier that served it)", example='"batch"'),
    Option("prices", "price_date", "DATE", money_values.parse_day, "those of this day (default: of each request's)",
           example='"2026-03-31"'),
    Option("prices", "price_tier_factor", "TIER=FACTOR", parse_tier_factor, "what tokens cost in a tier that a reply "
           "names, over their standard price; may be repeated", example='["priority=2"]', shape=_MANY),
    Option("prices", "price_usage", "NAME=USD", parse_usage_price, "the price of a tool call, or of a million tokens "
           "of another kind; may be repeated", example='["web_searches=0.01"]', shape=_MANY),
    Option("prices", "price_discount", "SHARE", units.parse_share, "off every token price, as agreed or for a batch",
           "0%"),

    Option("bill", "monthly_requests", "N", _amount, "the traffic to price a month for (default: this load's)",
           example='"30M"'),
    Option("bill", "utilisation", "SHARE", _some, "of the month in which there is traffic; replicas idle in the rest",
           "100%"),
    Option("bill", "pay_for", "WHAT", one_of("tokens", "replicas"), "tokens or replicas; the other is the alternative "
           "(default: replicas if they have a price, unless the server is a provider's)", example='"replicas"'),
    Option("bill", "replica_rate", "R", parse_request_rate, "the requests a second that one replica can carry, as a "
           "sweep finds it", example="12"),
    Option("bill", "price_kwh", "USD", within(units.parse_usd, 0, 1e6, "dollars a kWh"), "what energy costs, if a "
           "replica's hour does not include it", example="0.15"),
    Option("bill", "replica_watts", "N", _amount, "what a replica draws (default: as read with --gpus or --process)",
           example="900"),
    Option("bill", "pue", "X", _pue, "the data centre's power for each watt of that", "1"),
    Option("bill", "indirect", "NAME=USD/PERIOD", money_values.parse_charge, "a further cost a month, year, day, hour "
           "or request; may be repeated", example='["monitoring=300usd/month"]', shape=_MANY),
    Option("bill", "hosting_cost", "NAME=USD/PERIOD", money_values.parse_charge, "one that only your own replicas have",
           example='["upkeep=3000usd/month"]', shape=_MANY),

    Option("watch", "ask_server", "", parse_switch, "read a self-hosted engine's metrics and info routes", "true",
           shape=_SWITCH),
    Option("watch", "metrics", "URL", Url.parse, "scrape the server's Prometheus metrics from here instead",
           example='"http://localhost:8000/metrics"'),
    Option("watch", "process", "NAME|ID", parse_name, "read the CPU time, memory and GPU use of this local process and "
           "its children", example='"llama-server"'),
    Option("watch", "gpus", "N,N,...", values.parse_gpus, "read these GPUs (default: those that the process is on)",
           example="[0, 1]"),
    Option("watch", "watch_every", "TIME", _scrapes, "how often the metrics and the process are read", "500ms"),
    Option("watch", "cold_starts", "N", count_within(1, 1000), "after the load, send this many single requests, each "
           "after an idle period", example="5"),
    Option("watch", "idle", "TIME", parse_span, "that idle period; make it longer than the server keeps a model loaded",
           example='"6m"'),

    *(Option("executor", f"executor_{name}", "TEXT", parse_name, about, example=f'"{example}"')
      for name, (about, example) in EXECUTOR.items()),

    Option("tracing", "traceparent", "", parse_switch, "send each request as a sampled W3C trace", "true",
           shape=_SWITCH),
    Option("tracing", "otlp_port", "PORT", count_within(1, 65535), "receive the server's spans over OTLP/HTTP on this "
           "port of 127.0.0.1, and keep them with the run", example="4318"),
    Option("tracing", "otlp_wait", "TIME", parse_delay, "how long after the load its last spans may take", "6s"),

    Option("run", "label", "TEXT", parse_name, "a name for the run in reports, such as a commit", example='"nightly"'),
    Option("run", "keep_text", "", parse_switch, "store prompts and answers in the run's folder", "false",
           shape=_SWITCH),
    Option("run", "strict", "", parse_switch, "refuse a run whose disclosure has gaps", "false", shape=_SWITCH),
    Option("run", "max_spend", "USD", _spend, "stop before the run costs more than this", example='"5usd"'),
    Option("run", "workers", "N", count_within(1, 1024), "worker processes (default: as many as the load needs)",
           example="2"),
    Option("run", "ray", "ADDRESS", values.parse_cluster, "do the work on this Ray cluster: HOST:PORT, "
           "ray://HOST:PORT or auto", example='"10.0.0.1:6379"'),
    Option("run", "timestamps", "SOURCE", one_of("kernel", "clock"), "kernel receive times where there are any, or "
           "always the clock", "kernel"),

    Option("bench", "bench_budget", "TIME", parse_span, "the longest that a run sends for while it sizes itself "
           "(default: 10m)", example='"10m"'),

    Option("sweep", "budget", "TIME", parse_span, "the most time for a sweep, or for a run that sizes itself "
           "(default: up to 10m)", example='"10m"'),
    Option("sweep", "max_concurrency", "N", count_within(1, 10**6), "the most requests at a time that a sweep tries "
           "(default: 1,024 for each replica)", example="256"),

    Option("compare", "least_change", "SHARE", units.parse_share, "a smaller change is neither better nor worse", "5%"),
    Option("compare", "drift", "SHARE", within(units.parse_share, 0, 0.5, "a share from 0% to 50%"), "how much the "
           "server's speed varies between stored runs, as a standard deviation", "3%"),
    Option("compare", "compared", "FIGURE", Target.of_figure, "test only this, such as ttft.p95 or rag:cost.mean; may "
           "be repeated", example='["ttft.p95", "quality"]', shape=_MANY),
    Option("compare", "blocks", "N", count_within(4, 1000), "in a live comparison, the turns that each variant gets",
           "10"),

    Option("explain", "until", "END", one_of(*UNTIL), f"where a trace ends: {', '.join(UNTIL)}", "root"),
    Option("explain", "answer_stage", "NAME", parse_name, "the spans whose first token the user sees (default: the "
           "root, or the last call to a model)", example='"synthesis"'),
    Option("explain", "group_by", "ATTRIBUTE", parse_name, "tell request types apart by this too, beside the root's "
           "name", example='"http.route"'),
    Option("explain", "ignore", "NAME", parse_name, "leave out such spans, or traces with such a root; * is any text; "
           "may be repeated", example='["GET /health"]', shape=_MANY),
    Option("explain", "model_stage", "NAME", parse_name, "a stage that is a model's time, though its spans do not say "
           "so; may be repeated", example='["synthesis"]', shape=_MANY),
    Option("explain", "model_price", "'MODEL input=USD output=USD'", money_values.parse_model_price, "one model's "
           "prices per million tokens; may be repeated", example='["my-8b input=0.1 output=0.4"]', shape=_MANY),
    Option("explain", "stage_targets", "TARGET", lambda text: Target.parse(with_its_metric(text)), "limits for single "
           "stages", example='["rerank.p95<80ms"]', shape=_MANY),
    Option("explain", "formula", "FORMULA", parse_formula, "in place of traces: stages joined by + and max",
           example='"route + max(search, guard)"'),
    Option("explain", "stage", "NAME=TIMES", StageTimes.parse, "each one's times: 20ms, 10ms..50ms, p50:30ms,p99:200ms "
           "or mean:30ms,sd:10ms, and any ,share:40%",
           example='["route=20ms", "search=p50:40ms,p99:200ms", "guard=10ms..50ms"]', shape=_MANY),

    Option("fleet", "replicas", "N", count_within(1, MOST_REPLICAS), "the replicas that share the load (default: 1)",
           example="4"),
    Option("fleet", "balancer", "RULE", one_of(*Balancer), f"how they share it: {', '.join(Balancer)}", "round-robin"),
    Option("fleet", "headroom", "SHARE", units.parse_share, "capacity on top of the bare minimum", "20%"),
    Option("fleet", "spares", "N", count_within(0, MOST_REPLICAS), "replicas on top of that, for failures", "1"),
    Option("fleet", "price_replica_hour", "USD", parse_hourly, "what a replica costs an hour", example="2.5"),
    *PLAN_OPTIONS,

    Option("quota", "unit_tokens", "RATE", _unit, "the input tokens that a provisioned unit gives, such as 3400/min",
           example='"3400/min"'),
    Option("quota", "output_weight", "X", _weight, "an output token counts as this many input tokens", "1"),
    Option("quota", "cached_share", "SHARE", units.parse_share, "of the input, that is served from a cache", "0%"),
    Option("quota", "cached_weight", "X", _weight, "a cached token counts as this many", "0"),
    Option("quota", "min_units", "N", count_within(1, 10**9), "the fewest units that are sold", "1"),
    Option("quota", "unit_step", "N", count_within(1, 10**9), "units are sold in multiples of this", "1"),
    Option("quota", "price_unit_hour", "USD", parse_hourly, "what a unit costs an hour", example="1"),

    Option("segments", "segments", "'NAME KEY=VALUE ...'", values.split_segment, "a part of the traffic with its own "
           "settings and verdict, such as 'rag share=30% input-tokens=2000'; may be repeated", shape=_MANY),
    Option("variants", "variants", "'NAME KEY=VALUE ...'", values.split_segment, "an endpoint or a form of request to "
           "compare live, such as 'small model=8b'; may be repeated", shape=_MANY),
)
# fmt: on
BY_KEY = {option.key: option for option in OPTIONS}
_OF_A_SEGMENT = (
    *("targets", "model", "body", "input_tokens", "output_tokens", "batch_size", "shared_prefix", "tokenizer"),
    *("prompts", "prompt_column", "shuffle", "salt_prompts", "tenant"),
    *("golden", "golden_check", "golden_ignore_case", "scorer"),
    *(option.key for option in OPTIONS if option.section in ("tasks", "prices")),
)
SHARE = Option("segments", "share", "SHARE", values.parse_segment_share, "of the arrivals", example='"70%"')
SEGMENT_OPTIONS = {own.key: own for own in (SHARE, *OF_A_SEGMENT)} | {key: BY_KEY[key] for key in _OF_A_SEGMENT}


def keys_of(*names: str, without: Collection[str] = ()) -> list[str]:
    """Each name is a section's or an option's."""
    return [o.key for o in OPTIONS if (o.section in names or o.key in names) and o.key not in without]


_LOADS = ("rate", "stages", "burst", "max_in_flight", "concurrency", "duration", "requests", "warmup")
_OF_A_MEASURED_BILL = keys_of("bill", "replicas", "price_replica_hour")
SERVER_KEYS = keys_of("endpoint", "template", "watch", "executor", "tracing", "run", "golden")
WORKLOAD_KEYS = keys_of("", "traffic", "trace", "tasks", "prices", "segments")
BENCH_KEYS = keys_of(*SERVER_KEYS, *WORKLOAD_KEYS, *_OF_A_MEASURED_BILL, "budget")
_RECEIVING = ("otlp_port", "otlp_wait")
NOT_OF_A_SWEEP = (
    *_LOADS,
    *_RECEIVING,
    *keys_of("trace", "bill"),
    "price_replica_hour",
    "cold_starts",
    "idle",
    "keep_text",
)
SWEEP_KEYS = keys_of(*BENCH_KEYS, "sweep", without=(*NOT_OF_A_SWEEP, *keys_of("golden")))
DEPLOYMENT_KEYS = keys_of(*OF_REPLICAS, "autoscale", "admission", "ladder", "failures", "pools", "tiers", "techniques")
PREDICT_KEYS = keys_of(*BENCH_KEYS, *DEPLOYMENT_KEYS, "balancer", "export", without=("url", "cold_starts", "idle"))
_OF_A_PLAN = keys_of(*WORKLOAD_KEYS, *DEPLOYMENT_KEYS, "timeout", "fleet", "export", "indirect", "hosting_cost")
SIZE_KEYS = keys_of(*_OF_A_PLAN, "quota", without=("replicas",))
FRONTIER_KEYS = keys_of(*_OF_A_PLAN, "frontier", "workers", "ray", without=("concurrency",))
REPRICING_KEYS = keys_of("prices", *_OF_A_MEASURED_BILL)
EXPLAIN_KEYS = keys_of("targets", "preset", "explain", "seed", "prices", without=("stage_targets",))
REPORT_KEYS = keys_of("", *REPRICING_KEYS, "strict", "executor")
_OF_A_TRACE = keys_of("trace", without=("decimal",))
NOT_OF_A_COMPARISON = ("stages", "burst", *_OF_A_TRACE, "cold_starts", "idle", "margin", "declared", *_RECEIVING)
COMPARE_KEYS = keys_of(*BENCH_KEYS, "compare", "variants", without=("url", "budget", *NOT_OF_A_COMPARISON))
_OF_A_VARIANT = keys_of(
    *("endpoint", "template", "prices", "executor", "ask_server", "metrics", "process", "gpus", *_OF_A_MEASURED_BILL),
    *("input_tokens", "output_tokens", "batch_size", "shared_prefix", "prompts", "golden", "tokenizer"),
)
VARIANT_OPTIONS = {key: BY_KEY[key] for key in _OF_A_VARIANT}
_SUPPLY = keys_of("replicas", "price_replica_hour", *OF_REPLICAS, "autoscale", without=("starts_at",))
POOL_OPTIONS = {own.key: own for own in OF_A_POOL} | {
    key: BY_KEY[key] for key in keys_of(*_SUPPLY, "balancer", "prices")
}
TIER_OPTIONS = {own.key: own for own in OF_A_TIER} | {key: BY_KEY[key] for key in _SUPPLY}
PART_OPTIONS = {"segments": SEGMENT_OPTIONS, "variants": VARIANT_OPTIONS, "pools": POOL_OPTIONS, "tiers": TIER_OPTIONS}
