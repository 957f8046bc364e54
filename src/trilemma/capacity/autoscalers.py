"""Exports a scaling policy as a file for a real autoscaler: a Kubernetes HPA, a KEDA ScaledObject or Ray Serve.

No autoscaler behaves exactly as the simulated one did. Each file therefore opens with comments that list what it
cannot express or does differently. Names and queries come from the user, and stay text in YAML, in PromQL and in those
comments.
"""

import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from trilemma.capacity.layout import DEFAULT_POOL
from trilemma.capacity.settings import AutoscalerExportSettings
from trilemma.capacity.simulation import Scenario
from trilemma.capacity.spec import DeploymentSpec, PoolSpec
from trilemma.errors import InputError
from trilemma.policy.admission import QueueLimits
from trilemma.policy.autoscaling import DAY_S, AutoscalerConfig, AutoscalerPolicy, ScalingPolicy, ScheduledMinimum
from trilemma.text import printable
from trilemma.units import counted

YamlMapping = dict[str, object]

# The defaults of kube-controller-manager.
_DEFAULT_SYNC_S = 15
_DEFAULT_TOLERANCE = 0.1
# The API server refuses more than these.
_MAX_WINDOW_S = 3600
_MAX_PERIOD_S = 1800
_MAX_NAME_LENGTH = 253
_MAX_SCALER_NAME_LENGTH = 54  # KEDA puts "keda-hpa-" before it, in a label of at most 63
_POD_STEM_LENGTH = 58  # the API server cuts a generated name here, and adds five random characters
_MAX_TEMPLATE_HASH_LENGTH = 10
_GENERATED_CHARACTER = "[bcdfghjklmnpqrstvwxz2456789]"  # of both the hash and the random characters
_MIN_RATE_WINDOW_S = 60  # a rate needs two scrapes or more
_RAY_REPORT_INTERVAL_S = 10  # Ray's look-back must be longer than the time between replicas' reports
_RAY_NO_LIMIT = 100_000
_NOON_MIN = 720
_COMMENT_WIDTH = 118
_PROMQL_STRING_OR_SPACE = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`)|(?:\s|#[^\r\n]*)+""")


class AutoscalerFile(NamedTuple):
    """The text of an exported file, and the notes that its header holds."""

    text: str
    notes: list[str]


class _ScalingMetric(NamedTuple):
    """A PromQL query, and the value for each replica that the autoscaler keeps it at."""

    name: str
    query: str
    target: str


def check_exportable(export_flag: str | None, *, has_replicas: bool) -> None:
    """Raises an InputError if a flag asks for an autoscaler's file, and the plan has no replicas to scale."""
    if export_flag and not has_replicas:
        raise InputError(f"{export_flag} exports how your own replicas scale, and this plan has no pool of them")


def build_autoscaler_policy(scenario: Scenario, settings: AutoscalerExportSettings) -> AutoscalerPolicy | None:
    """Returns the policy of a deployment's main pool, or None if no pool has replicas."""
    if scenario.plan is None:
        return None
    plan = scenario.plan.opening(scenario.demand.opening_rate)
    pool = plan.main
    if pool is None:
        return None
    default_name = "model" if pool.name == DEFAULT_POOL else pool.name
    return AutoscalerPolicy(
        name=settings.name or default_name,
        scaling=pool.supply.scaling,
        replicas=pool.supply.replicas,
        slots=pool.slots,
        in_flight=pool.calm_in_flight,
        query=settings.query,
        prometheus=settings.prometheus,
        notes=tuple(_describe_rest_of_plan(plan, pool)),
    )


def _describe_rest_of_plan(plan: DeploymentSpec, exported: PoolSpec) -> Iterator[str]:
    others = [name for name in plan.supplies if name != exported.name]
    if others:
        yield f"The plan also counts on {', '.join(others)}, which this file does not scale."
    if exported.supply.warm_pool:
        yield f"The plan also counts on a warm pool of {counted(exported.supply.warm_pool, 'replica')}."
    if plan.admission != QueueLimits() or plan.degradation.rungs:
        yield "The plan's queue and ladder need a gateway in front of the replicas."
    if plan.techniques:
        yield f"The replicas are taken to run with {'; '.join(basis.technique for basis in plan.techniques)}."


def export_hpa(policy: AutoscalerPolicy) -> AutoscalerFile:
    """Exports the policy as a HorizontalPodAutoscaler on external metrics."""
    notes: list[str] = []
    manifest, spec = _kubernetes_object("autoscaling/v2", "HorizontalPodAutoscaler", policy, notes)
    scaling = _active_scaling(policy)
    if scaling is None:
        count = _fixed_replicas(policy, notes)
        notes.append("With no metric, Kubernetes adds one for CPU. It cannot move the count.")
        spec |= {"minReplicas": count, "maxReplicas": count}
        return _render(policy, manifest, notes)

    shifts = _active_shifts(scaling)
    metrics = _load_metrics(policy, scaling, notes)
    metrics += [_shift_metric(number, shift) for number, shift in enumerate(shifts, 1)]
    notes.append("An HPA cannot ask Prometheus: an adapter must serve the external metrics. The file has the queries.")
    if shifts:
        notes.append("An HPA has no schedule, so each shift is one more metric, from Prometheus' clock in UTC.")
    if not scaling.min_replicas:
        notes.append(
            "This keeps 1 replica where the plan scales to zero. Use KEDA, or from Kubernetes 1.37 set minReplicas to "
            f"0, which waits for the down window and not for {scaling.idle_s} s without load."
        )
    tolerance: YamlMapping = {}
    if scaling.tolerance != _DEFAULT_TOLERANCE:
        tolerance = {"tolerance": _decimal(scaling.tolerance)}
        notes.append("The tolerance needs Kubernetes 1.33, and before 1.37 the HPAConfigurableTolerance feature gate.")

    queries = _comment(f"The metrics, as queries for {policy.prometheus}:")
    external_metrics = []
    for metric in metrics:
        name = f"{_kubernetes_name(policy.name, _MAX_SCALER_NAME_LENGTH)}-{metric.name}"
        queries += _comment(f"{name}: {metric.query}", wrap=False)
        source = {"metric": {"name": name}, "target": {"type": "AverageValue", "averageValue": metric.target}}
        external_metrics.append({"type": "External", "external": source})
    spec |= {
        "minReplicas": max(1, scaling.min_replicas),
        "maxReplicas": scaling.max_replicas,
        "metrics": external_metrics,
    }
    spec["behavior"] = _hpa_behavior(policy, scaling, tolerance, notes)
    return _render(policy, manifest, notes, queries)


def export_keda(policy: AutoscalerPolicy) -> AutoscalerFile:
    """Exports the policy as a KEDA ScaledObject with Prometheus and cron triggers."""
    notes: list[str] = []
    manifest, spec = _kubernetes_object("keda.sh/v1alpha1", "ScaledObject", policy, notes)
    scaling = _active_scaling(policy)
    if scaling is None:
        count = _fixed_replicas(policy, notes)
        notes.append("KEDA needs a trigger, so there is one for the clock. It cannot move the count.")
        spec |= {"minReplicaCount": count, "maxReplicaCount": count, "triggers": [_cron_trigger(count, 0, _NOON_MIN)]}
        return _render(policy, manifest, notes)

    triggers: list[YamlMapping] = []
    for metric in _load_metrics(policy, scaling, notes):
        source = {"serverAddress": policy.prometheus, "query": metric.query, "threshold": metric.target}
        # While replicas must exist, missing data is a fault, and must not read as no load.
        source["ignoreNullValues"] = "false" if scaling.min_replicas else "true"
        triggers.append({"type": "prometheus", "name": metric.name, "metricType": "AverageValue", "metadata": source})
    shifts = _active_shifts(scaling)
    for shift in shifts:
        triggers += _shift_triggers(shift, notes)
    if shifts:
        notes.append("The schedule is in UTC. Change each timezone if its times are local.")
    if scaling.tolerance != _DEFAULT_TOLERANCE:
        notes.append(
            f"The tolerance of {scaling.tolerance:g} is left out, as older KEDA has no field for it. Set it for the "
            f"cluster with --horizontal-pod-autoscaler-tolerance, which is {_DEFAULT_TOLERANCE} by default."
        )

    spec |= {"minReplicaCount": scaling.min_replicas, "maxReplicaCount": scaling.max_replicas}
    if not scaling.min_replicas:  # these two act only to and from zero
        spec |= {"pollingInterval": scaling.sync_s, "cooldownPeriod": scaling.idle_s}
        notes.append("At zero replicas, a gateway must hold the requests: a Kubernetes Service does not.")
    spec["advanced"] = {"horizontalPodAutoscalerConfig": {"behavior": _hpa_behavior(policy, scaling, {}, notes)}}
    spec["triggers"] = triggers
    return _render(policy, manifest, notes)


def export_ray_serve(policy: AutoscalerPolicy) -> AutoscalerFile:
    """Exports the policy as the `deployments` block of a Ray Serve config."""
    name = printable(policy.name) or "pool"
    notes = [f'Put this under your application in the Serve config. Its deployment must be named "{name}".']
    scaling = _active_scaling(policy)
    if scaling is None:
        count = _fixed_replicas(policy, notes)
        config: YamlMapping = {"min_replicas": count, "max_replicas": count}
    else:
        config = {
            "min_replicas": scaling.min_replicas,
            "max_replicas": scaling.max_replicas,
            "initial_replicas": min(max(policy.replicas, scaling.min_replicas), scaling.max_replicas),
            "target_ongoing_requests": float(_round_target(policy.in_flight, notes)),
            "look_back_period_s": max(scaling.average_s, _RAY_REPORT_INTERVAL_S + 1),
            "upscale_delay_s": scaling.up_window_s,
            "downscale_delay_s": scaling.down_window_s,
        }
        if not scaling.min_replicas:
            config["downscale_to_zero_delay_s"] = scaling.idle_s
        notes += _ray_differences(policy, scaling)
    if policy.slots is None:
        notes.append(
            f"The plan does not limit a replica's requests, so Ray's limit of 5 is raised to {_RAY_NO_LIMIT:,}."
        )
    deployment = {"name": name, "max_ongoing_requests": policy.slots or _RAY_NO_LIMIT, "autoscaling_config": config}
    return _render(policy, {"deployments": [deployment]}, notes)


AUTOSCALER_EXPORTERS: dict[str, Callable[[AutoscalerPolicy], AutoscalerFile]] = {
    "hpa": export_hpa,
    "keda": export_keda,
    "ray_serve": export_ray_serve,
}


def _ray_differences(policy: AutoscalerPolicy, scaling: AutoscalerConfig) -> Iterator[str]:
    yield "Ray has delays in place of windows: it moves to its latest count once it has wanted to move for that long."
    yield "Ray has no tolerance, pace or sync period, so it may move sooner and further than was simulated."
    if scaling.rule == "scheduled" or scaling.signal == "rate":
        instead = "the clock" if scaling.rule == "scheduled" else "the request rate"
        yield f"This scales on {_decimal(policy.in_flight)} ongoing requests for each replica, and not on {instead}."
    if scaling.rule == "predictive":
        yield "The forecast is left out: Ray's default policy only reacts."
    if shifts := _active_shifts(scaling):
        times = [
            f"{shift.replicas} from {_time_of_day(shift.from_s)} to {_time_of_day(shift.to_s)}" for shift in shifts
        ]
        yield f"The schedule is left out. Raise min_replicas from outside: {'; '.join(times)}."
    if scaling.average_s <= _RAY_REPORT_INTERVAL_S:
        look_back_s = _RAY_REPORT_INTERVAL_S + 1
        yield f"The average is over {look_back_s} s, not {scaling.average_s} s: replicas report too seldom."
    if not scaling.min_replicas:
        yield "The wait before zero starts only when one replica is left, so zero may come later than was simulated."
    if policy.query:
        yield "The query is not used: Ray counts requests itself."


def _active_scaling(policy: AutoscalerPolicy) -> AutoscalerConfig | None:
    """Returns the scaling rule, or None if nothing can change the count, as with an empty schedule."""
    scaling = policy.scaling
    if scaling is None or (scaling.rule == "scheduled" and not _active_shifts(scaling)):
        return None
    return scaling


def _fixed_replicas(policy: AutoscalerPolicy, notes: list[str]) -> int:
    count = policy.scaling.min_replicas if policy.scaling else policy.replicas
    notes.append("The fleet is fixed, so the least and the most replicas are the same.")
    if not count:
        notes.append("An autoscaler cannot hold zero replicas, so this holds 1.")
    return max(1, count)


# Kubernetes objects


def _kubernetes_object(
    api_version: str, kind: str, policy: AutoscalerPolicy, notes: list[str]
) -> tuple[YamlMapping, YamlMapping]:
    """Returns an object that scales the policy's Deployment, and its `spec`, for the caller to fill in."""
    deployment = _kubernetes_name(policy.name)
    if deployment != policy.name:
        notes.append(f'The name is not valid in Kubernetes, so this scales the Deployment "{deployment}".')
    if policy.slots is not None:
        notes.append(f"The limit of {policy.slots} requests at once for each replica must be set in your gateway.")
    spec: YamlMapping = {"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": deployment}}
    metadata = {"name": _kubernetes_name(deployment, _MAX_SCALER_NAME_LENGTH)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}, spec


def _kubernetes_name(text: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Makes the text a DNS subdomain. One that is valid already is kept."""
    labels = (re.sub(r"[^a-z0-9-]+", "-", label).strip("-") for label in text.lower().split("."))
    return ".".join(filter(None, labels))[:max_length].rstrip("-.") or "pool"


def _hpa_behavior(
    policy: AutoscalerPolicy, scaling: AutoscalerConfig, tolerance: YamlMapping, notes: list[str]
) -> YamlMapping:
    if scaling.sync_s != _DEFAULT_SYNC_S:
        notes.append(
            f"The sync period of {scaling.sync_s} s can be set only for the cluster, with "
            f"--horizontal-pod-autoscaler-sync-period, which is {_DEFAULT_SYNC_S} s by default."
        )
    if policy.replicas > max(1, scaling.min_replicas):
        notes.append(f"The plan starts with {policy.replicas} replicas. Set that in the Deployment.")
    return {
        "scaleUp": _hpa_rules("up", scaling.up_window_s, scaling.up_policy, notes) | tolerance,
        "scaleDown": _hpa_rules("down", scaling.down_window_s, scaling.down_policy, notes) | tolerance,
    }


def _hpa_rules(direction: str, window_s: int, pace: ScalingPolicy, notes: list[str]) -> YamlMapping:
    """Returns the scaling rules for one direction, within the API server's limits."""
    if window_s > _MAX_WINDOW_S:
        notes.append(f"The {direction} window of {window_s} s is cut to {_MAX_WINDOW_S} s, the most in Kubernetes.")
    rules: YamlMapping = {"stabilizationWindowSeconds": min(window_s, _MAX_WINDOW_S)}
    if not pace.replicas and not pace.share:
        return rules | {"selectPolicy": "Disabled"}
    period_s = min(max(1, pace.period_s), _MAX_PERIOD_S)
    if period_s != pace.period_s:
        notes.append(f"The {direction} pace's period is {period_s} s, as Kubernetes refuses {pace.period_s} s.")
    percent = max(1, round(100 * pace.share)) if pace.share else 0
    if not math.isclose(percent, 100 * pace.share):
        notes.append(f"The {direction} pace of {100 * pace.share:g}% is rounded to {percent}%.")
    limits = {"Pods": pace.replicas, "Percent": percent}
    policies = [{"type": kind, "value": value, "periodSeconds": period_s} for kind, value in limits.items() if value]
    return rules | {"selectPolicy": "Max", "policies": policies}


# PromQL


def _load_metrics(policy: AutoscalerPolicy, scaling: AutoscalerConfig, notes: list[str]) -> list[_ScalingMetric]:
    """Returns the metrics that follow the load: its average, and its forecast under a predictive rule."""
    if scaling.rule == "scheduled":
        return []
    query = _strip_promql_comments(policy.query or "")
    is_vllm_rate = not query and scaling.signal == "rate"  # which is an average already
    query = query or _vllm_query(policy, scaling, notes)
    average = query
    if scaling.average_s > 1 and not is_vllm_rate:
        average = f"avg_over_time({_subquery(query, scaling.average_s)})"
    target = _round_target(scaling.target, notes)
    metrics = [_ScalingMetric(scaling.signal, average, target)]
    notes.append("Prometheus sees the signal once in each scrape, so later and more coarsely than was simulated.")
    if scaling.rule == "predictive":
        forecast = f"predict_linear({_subquery(query, scaling.trend_s)}, {scaling.horizon_s})"
        metrics.append(_ScalingMetric("forecast", f"clamp_min({forecast}, 0)", target))
        notes.append(f"A new series is forecast from two points. The simulation waited for {scaling.trend_s / 2:g} s.")
    return metrics


def _vllm_query(policy: AutoscalerPolicy, scaling: AutoscalerConfig, notes: list[str]) -> str:
    deployment = _kubernetes_name(policy.name)
    pods = f'{{pod=~"{_pod_pattern(deployment)}"}}'
    if _has_cut_pod_names(deployment):
        notes.append(
            "Kubernetes cuts the pod names of a Deployment with so long a name. If another one's name starts the same "
            "way, the query may count its pods too; then give a query on a label of your own."
        )
    notes.append("The query finds vLLM's metrics by their pod label, in any namespace. Check that it returns a value.")
    if policy.slots is not None:
        notes.append("vLLM's metrics miss the requests that wait in a gateway. Give a query on the gateway's own.")
    if not scaling.min_replicas:
        notes.append("At zero replicas vLLM has no metrics, so load cannot wake the pool. Give a query on a gateway's.")
    if scaling.signal == "in-flight":
        return f"sum(vllm:num_requests_running{pods}) + sum(vllm:num_requests_waiting{pods})"
    notes.append("vLLM counts requests as they finish, so in overload its rate is below the rate of arrivals.")
    window_s = max(scaling.average_s, _MIN_RATE_WINDOW_S)
    if window_s != scaling.average_s:
        notes.append(f"The rate is over {window_s} s, not {scaling.average_s} s, to span two scrapes or more.")
    return f"sum(rate(vllm:request_success_total{pods}[{window_s}s]))"


def _pod_pattern(deployment: str) -> str:
    """Returns a regular expression for the whole names of a Deployment's pods.

    A pod is named NAME-HASH- and five random characters, with all before those cut to 58 characters. The pattern allows
    only these forms, so that "chat" does not count the pods of "chat-large".
    """
    stem = f"{deployment}-"[:_POD_STEM_LENGTH]
    room = _POD_STEM_LENGTH - len(stem)
    endings = []
    if room >= 2:
        max_hash_length = min(_MAX_TEMPLATE_HASH_LENGTH, room - 1)
        endings.append(f"{_GENERATED_CHARACTER}{{1,{max_hash_length}}}-{_GENERATED_CHARACTER}{{5}}")
    if _has_cut_pod_names(deployment):
        endings.append(f"{_GENERATED_CHARACTER}{{{room + 5}}}")
    return f"{stem.replace('.', '[.]')}({'|'.join(endings)})"


def _has_cut_pod_names(deployment: str) -> bool:
    """Returns whether a Deployment's name is so long that Kubernetes may cut the names of its pods."""
    return len(f"{deployment}-") + _MAX_TEMPLATE_HASH_LENGTH >= _POD_STEM_LENGTH


def _strip_promql_comments(query: str) -> str:
    """Puts a query on one line without its comments, one of which would swallow whatever is put after it."""
    return _PROMQL_STRING_OR_SPACE.sub(lambda match: match[1] or " ", query).strip()


def _subquery(query: str, window_s: int) -> str:
    """Selects the recent values of an instant query. Without a step, Prometheus would take one a minute."""
    step_s = min(5, max(1, window_s // 6))
    return f"({query})[{window_s}s:{step_s}s]"


def _round_target(value: float, notes: list[str]) -> str:
    text = _decimal(max(value, 0.001))
    if not math.isclose(float(text), value, rel_tol=0.001):
        notes.append(f"The target of {value:g} is rounded to {text}.")
    return text


def _decimal(value: float) -> str:
    """Formats a number to a thousandth, which is all that an HPA keeps, and never with an exponent."""
    return f"{value:.3f}".rstrip("0").rstrip(".")


# Schedules


def _active_shifts(scaling: AutoscalerConfig) -> list[ScheduledMinimum]:
    return [shift for shift in scaling.schedule if shift.replicas]


def _start_and_length_s(shift: ScheduledMinimum) -> tuple[float, float]:
    """Returns when in the day a shift starts, and how long it lasts. Equal ends mean a whole day."""
    return shift.from_s % DAY_S, (shift.to_s - shift.from_s) % DAY_S or DAY_S


def _shift_metric(number: int, shift: ScheduledMinimum) -> _ScalingMetric:
    """Returns a metric that is the shift's replicas during the shift, and 0 outside it."""
    start_s, length_s = map(_decimal, _start_and_length_s(shift))
    is_inside = f"(time() - {start_s}) % {DAY_S} < bool {length_s}"
    return _ScalingMetric(f"shift-{number}", f"vector({shift.replicas} * ({is_inside}))", "1")


def _shift_triggers(shift: ScheduledMinimum, notes: list[str]) -> list[YamlMapping]:
    start_s, length_s = _start_and_length_s(shift)
    start_min = math.floor(start_s / 60)
    end_min = math.ceil((start_s + length_s) / 60)
    if shift.from_s % 60 or shift.to_s % 60:
        notes.append("Cron counts in minutes, so shifts are widened to whole ones.")
    if 60 * (end_min - start_min) >= DAY_S:
        # KEDA refuses an end that equals the start, so a whole day is two halves.
        return [_cron_trigger(shift.replicas, 0, _NOON_MIN), _cron_trigger(shift.replicas, _NOON_MIN, 0)]
    return [_cron_trigger(shift.replicas, start_min, end_min)]


def _cron_trigger(replicas: int, start_min: int, end_min: int) -> YamlMapping:
    start, end = (f"{minute % 60} {minute // 60 % 24} * * *" for minute in (start_min, end_min))
    metadata = {"timezone": "Etc/UTC", "start": start, "end": end, "desiredReplicas": str(replicas)}
    return {"type": "cron", "metadata": metadata}


def _time_of_day(time_s: float) -> str:
    hour, minute = divmod(int(time_s % DAY_S // 60), 60)
    return f"{hour:02}:{minute:02}"


# The file


def _render(policy: AutoscalerPolicy, manifest: YamlMapping, notes: list[str], queries: str = "") -> AutoscalerFile:
    notes = list(dict.fromkeys(notes))
    header = _comment_list("Parts of the plan that no autoscaler holds:", policy.notes)
    header += _comment_list("Notes:", notes)
    return AutoscalerFile(header + queries + _dump_yaml(manifest), notes)


def _dump_yaml(manifest: YamlMapping) -> str:
    """Writes YAML with every string value quoted.

    PyYAML by itself quotes only what YAML 1.1 would misread, and Kubernetes reads more: a Deployment named `y` would be
    a boolean to it, and one named `1e3` a number.
    """
    import yaml

    document = yaml.representer.SafeRepresenter(default_flow_style=False, sort_keys=False).represent_data(manifest)
    nodes = [document]
    while nodes:
        node = nodes.pop()
        if isinstance(node, yaml.MappingNode):
            nodes += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.ScalarNode) and node.tag == yaml.SafeLoader.DEFAULT_SCALAR_TAG:
            node.style = '"'
            node.value = node.value.encode(errors="replace").decode()  # YAML cannot hold a lone surrogate
    return str(yaml.serialize(document, Dumper=yaml.SafeDumper, width=sys.maxsize))


def _comment(sentence: str, *, wrap: bool = True) -> str:
    lines = [printable(sentence)]
    if wrap:
        lines = textwrap.wrap(
            lines[0], _COMMENT_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    return "".join(f"# {line}\n" for line in lines)


def _comment_list(heading: str, sentences: Iterable[str]) -> str:
    items = "".join(_comment(f"- {sentence}") for sentence in sentences)
    return _comment(heading) + items if items else ""
