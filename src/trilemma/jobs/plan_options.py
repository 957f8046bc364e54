"""The settings of a deployment, of what-ifs and of a frontier. They are part of the table in options.py."""

from functools import partial

from trilemma import units
from trilemma.jobs import plan_values as plan
from trilemma.jobs.option import Option, parse_delay, parse_hourly, parse_request_rate, parse_span
from trilemma.jobs.plan_values import whole_seconds
from trilemma.jobs.values import (
    Shape,
    count_within,
    one_of,
    parse_name,
    parse_path,
    parse_switch,
    split_segment,
    within,
)
from trilemma.policy.balancing import MOST_REPLICAS
from trilemma.policy.ladder import Relief
from trilemma.workload.lengths import Pause

OF_REPLICAS = ("startup", "slots", "warm_pool", "warm_start", "price_warm_hour")
_MANY, _SWITCH = Shape.MANY, Shape.SWITCH
_count = count_within(0, MOST_REPLICAS)
_quota = within(partial(units.parse_rate, unit_required=True), 1e-5, 1e12, "a rate above 0, such as 500/min")

# fmt: off
PLAN_OPTIONS = (
    Option("fleet", "startup", "TIME", plan.parse_startup, "until a new replica is ready, or its phases, such as "
           "image=40s,model-load=1m", "2m", '{ image = "40s", driver = "10s", model-load = "60s", warm-up = "10s" }'),
    Option("fleet", "slots", "N", count_within(1, 10**6), "the most requests that a replica is sent at once (default: "
           "no limit; with overflow, a queue or a ladder, what it holds within the targets)", example="32"),
    Option("fleet", "warm_pool", "N", _count, "replicas that stand by, started but asleep", "0"),
    Option("fleet", "warm_start", "TIME", parse_delay, "until one of those is ready (default: the phase warm-up, else "
           "10s)", example='"10s"'),
    Option("fleet", "price_warm_hour", "USD", parse_hourly, "what one costs an hour (default: as a replica)",
           example="0.5"),

    Option("autoscale", "autoscale", "RULE", one_of("none", "reactive", "predictive", "scheduled"), "none, reactive, "
           "predictive or scheduled (default: reactive, once anything here is given)", example='"reactive"'),
    Option("autoscale", "min_replicas", "N", _count, "0 scales to zero", "1"),
    Option("autoscale", "max_replicas", "N", count_within(1, MOST_REPLICAS), "(default: what the peak needs)",
           example="20"),
    Option("autoscale", "scale_on", "SIGNAL", one_of("in-flight", "rate"), "in-flight, which counts waiting requests "
           "too, or the rate of arrivals", "in-flight"),
    Option("autoscale", "scale_target", "N|SHARE", plan.parse_scale_target, "that signal for one replica, or a share "
           "of the load that it holds within the targets", "70%"),
    Option("autoscale", "average_over", "TIME", whole_seconds(1, 3600), "the signal is a mean over this long", "30s"),
    Option("autoscale", "sync_period", "TIME", whole_seconds(1, 3600), "how often the autoscaler decides", "15s"),
    Option("autoscale", "tolerance", "SHARE", units.parse_share, "it ignores a signal this near its target", "10%"),
    Option("autoscale", "scale_up", "PACE", plan.parse_pace, "how fast it may add", "100% or 4 every 15s"),
    Option("autoscale", "scale_down", "PACE", plan.parse_pace, "how fast it may remove", "100% every 15s"),
    Option("autoscale", "scale_up_window", "TIME", whole_seconds(0, 3600), "it adds only what was wanted for this "
           "long", "0"),
    Option("autoscale", "scale_down_window", "TIME", whole_seconds(0, 3600), "it keeps what was wanted within this "
           "long", "5m"),
    Option("autoscale", "zero_after", "TIME", whole_seconds(1, 86_400), "idle time before the last replica goes", "5m"),
    Option("autoscale", "trend_over", "TIME", whole_seconds(2, 3600), "predictive: the past that a line is drawn "
           "through", "5m"),
    Option("autoscale", "look_ahead", "TIME", whole_seconds(1, 86_400), "predictive: how far ahead it is read "
           "(default: the start-up and a sync period)", example='"2m"'),
    Option("autoscale", "schedule", "'N from HH:MM to HH:MM'", plan.parse_shift, "at least this many replicas, every "
           "day; may be repeated", example='["8 from 08:00 to 18:00"]', shape=_MANY),
    Option("autoscale", "starts_at", "HH:MM", plan.parse_time_of_day, "the time of day at which the load starts",
           "00:00"),

    Option("admission", "queue_size", "N", count_within(0, 10**7), "the most requests that wait for a slot; others are "
           "shed, the lowest priority first", example="200"),
    Option("admission", "max_wait", "TIME", parse_span, "a request that waited this long is shed", example='"2s"'),

    Option("ladder", "ladder", "STEP,STEP,...", plan.parse_ladder, f"degradations, in the order of use: "
           f"{', '.join(Relief)}", example='["shorter-prompt 30%", "cap-output 128", "shed"]'),
    Option("ladder", "ladder_high", "SHARE", plan.parse_pressure, "it climbs above this pressure; over 100%, requests "
           "wait", "100%"),
    Option("ladder", "ladder_low", "SHARE", plan.parse_pressure, "it comes down below this", "70%"),
    Option("ladder", "ladder_climb", "TIME", whole_seconds(0, 3600), "of high pressure, for each step up", "2s"),
    Option("ladder", "ladder_calm", "TIME", whole_seconds(0, 3600), "of low pressure, for each step down", "15s"),

    Option("failures", "outages", "OUTAGE", plan.parse_outage, "such as '1 replica at 2m', 'pool NAME at 2m for 5m' or "
           "'region NAME at 2m'; may be repeated", example='["1 replica at 2m"]', shape=_MANY),
    Option("failures", "detect_after", "TIME", parse_delay, "until health checks notice it", "10s"),
    Option("failures", "failover", "", parse_switch, "then try elsewhere each request that had no output yet", "true",
           shape=_SWITCH),

    Option("techniques", "techniques", "'NAME KEY=VALUE ...'", plan.parse_technique, f"simulate with this in use: "
           f"{', '.join(plan.TECHNIQUES)}; may be repeated", example='["prompt-cache hit=40%"]', shape=_MANY),
    Option("techniques", "what_if", "'NAME KEY=VALUE ...'", plan.parse_technique, "one of those, to try beside the "
           "plan as it is; may be repeated", example='["speculative acceptance=70%", "shorter-outputs by=30%"]',
           shape=_MANY),

    Option("frontier", "vary", "SETTING=A,B,...", plan.parse_varied, "search just these, such as min-replicas=1,2,4, "
           "POOL.slots=16,32, POOL=on,off or ladder=on,off; may be repeated", example="{ min_replicas = [1, 2, 4] }",
           shape=_MANY),
    Option("frontier", "max_candidates", "N", count_within(1, 100_000), "a larger search is refused", "1000"),

    Option("export", "export_name", "NAME", parse_name, "the workload that it scales (default: the pool's name)",
           example='"my-model"'),
    Option("export", "export_query", "PROMQL", parse_name, "its signal, as a total over the pool (default: from "
           "vLLM's metrics)", example='"sum(my_requests_in_flight)"'),
    Option("export", "export_prometheus", "URL", parse_name, "where KEDA asks for that", "http://prometheus:9090"),

    Option("pools", "pools", "'NAME KEY=VALUE ...'", split_segment, "capacity, in place of the one fleet, such as "
           "'spill kind=serverless cold-start=20s'; may be repeated", shape=_MANY),
    Option("tiers", "tiers", "'NAME KEY=VALUE ...'", split_segment, "a service before the model, such as 'search "
           "time=30ms capacity=200/s'; may be repeated", shape=_MANY),
)
OF_A_SEGMENT = (
    Option("segments", "priority", "N", count_within(0, 100), "a higher one goes first in a queue", "0"),
    Option("segments", "exempt", "", parse_switch, "the ladder leaves it alone", "false"),
)
OF_A_POOL = (
    Option("pools", "kind", "KIND", one_of("replicas", "serverless", "api"), "", "replicas"),
    Option("pools", "twin", "FILE", parse_path, ""),
    Option("pools", "rank", "N", count_within(1, 100), ""),
    Option("pools", "small", "", parse_switch, "", "false"),
    Option("pools", "region", "NAME", parse_name, ""),
    Option("pools", "ttft", "TIME", Pause.parse, ""),
    Option("pools", "tpot", "TIME", parse_span, ""),
    Option("pools", "quota_requests", "RATE", _quota, ""),
    Option("pools", "quota_tokens", "RATE", _quota, ""),
    Option("pools", "quota_window", "TIME", parse_span, "", "60s"),
    Option("pools", "refusal_time", "TIME", parse_delay, "", "50ms"),
    Option("pools", "cold_start", "TIME", parse_delay, "", "30s"),
    Option("pools", "keep_warm", "TIME", parse_delay, "", "5m"),
)
OF_A_TIER = (
    Option("tiers", "time", "TIME", Pause.parse, ""),
    Option("tiers", "capacity", "RATE", parse_request_rate, ""),
    Option("tiers", "holds", "", parse_switch, "", "false"),
    Option("tiers", "skipped_by", "STEP", lambda text: Relief(one_of("no-reranking", "no-tools")(text)), ""),
    Option("tiers", "only_for", "SEGMENT", parse_name, "", shape=_MANY),
)
# fmt: on
