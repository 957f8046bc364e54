"""A scaling policy as a file for a real autoscaler, with a note on all that the file cannot hold or does otherwise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trilemma.policy.autoscaling import DAY_S, Scaling, Shift
from trilemma.report.manifests import (
    Document,
    Metric,
    as_yaml,
    bullets,
    comment,
    cron,
    crons,
    decimal,
    has_cut_pod_names,
    kubernetes_name,
    one_line,
    over,
    pod_pattern,
    rounded_target,
    scaling_rules,
    shift_metric,
)
from trilemma.text import printable

_SYNC_S, _TOLERANCE = 15, 0.1  # kube-controller-manager's defaults
_LONGEST_NAME = 54  # KEDA puts "keda-hpa-" before it, in a label of at most 63
_SHORTEST_RATE_S = 60  # a rate needs two scrapes or more
_RAY_REPORTS_S = 10  # Ray's look-back must be longer than the time between replicas' reports
_NO_LIMIT = 100_000


@dataclass(frozen=True, kw_only=True)
class Policy:
    name: str  # the user's, for the pool or Deployment; any text
    scaling: Scaling | None  # None: a fixed fleet
    replicas: int  # the fixed count, or the count to start with
    slots: int | None  # the most requests that a gateway sends to one replica at once
    in_flight: float  # on one replica at the scaling target
    query: str | None  # PromQL for the signal, as an instant total over the pool; None: vLLM's metrics
    prometheus: str  # its address
    beside: tuple[str, ...]  # sentences on the parts of the plan that no autoscaler holds


class Exported(NamedTuple):
    text: str
    notes: list[str]


def _hpa(policy: Policy) -> Exported:
    notes: list[str] = []
    scaling = _moving(policy)
    document, target = _object("autoscaling/v2", "HorizontalPodAutoscaler", policy, notes)
    if scaling is None:
        count = _fixed(policy, notes)
        notes.append("With no metric, Kubernetes adds one for CPU. It cannot move the count.")
        spec: Document = {"minReplicas": count, "maxReplicas": count}
        return _file(policy, document | {"spec": target | spec}, notes)
    metrics = _load_metrics(policy, scaling, notes)
    metrics += [shift_metric(index, shift) for index, shift in enumerate(_shifts(scaling), 1)]
    notes.append("An HPA cannot ask Prometheus: an adapter must serve the external metrics. The file has the queries.")
    if _shifts(scaling):
        notes.append("An HPA has no schedule, so each shift is one more metric, from Prometheus' clock in UTC.")
    if not scaling.least:
        notes.append(
            "This keeps 1 replica where the plan scales to zero. Use KEDA, or from Kubernetes 1.37 set minReplicas to "
            f"0, which waits for the down window and not for {scaling.idle_s} s without load."
        )
    tolerance: Document = {}
    if scaling.tolerance != _TOLERANCE:
        tolerance = {"tolerance": decimal(scaling.tolerance)}
        notes.append("The tolerance needs Kubernetes 1.33, and before 1.37 the HPAConfigurableTolerance feature gate.")
    queries = comment(f"The metrics, as queries for {policy.prometheus}:")
    external: list[Document] = []
    for metric in metrics:
        name = f"{kubernetes_name(policy.name, _LONGEST_NAME)}-{metric.name}"
        queries += comment(f"{name}: {metric.query}", wrap=False)
        source = {"metric": {"name": name}, "target": {"type": "AverageValue", "averageValue": metric.target}}
        external.append({"type": "External", "external": source})
    spec = {"minReplicas": max(1, scaling.least), "maxReplicas": scaling.most, "metrics": external}
    spec["behavior"] = _behavior(policy, scaling, tolerance, notes)
    return _file(policy, document | {"spec": target | spec}, notes, queries)


def _keda(policy: Policy) -> Exported:
    notes: list[str] = []
    scaling = _moving(policy)
    document, target = _object("keda.sh/v1alpha1", "ScaledObject", policy, notes)
    if scaling is None:
        count = _fixed(policy, notes)
        notes.append("KEDA needs a trigger, so there is one for the clock. It cannot move the count.")
        spec: Document = {"minReplicaCount": count, "maxReplicaCount": count}
        return _file(policy, document | {"spec": target | spec | {"triggers": [cron(count, 0, 720)]}}, notes)
    triggers: list[Document] = []
    for metric in _load_metrics(policy, scaling, notes):
        source = {"serverAddress": policy.prometheus, "query": metric.query, "threshold": metric.target}
        # While replicas must exist, no data is a fault, and must not read as no load.
        source["ignoreNullValues"] = "false" if scaling.least else "true"
        triggers.append({"type": "prometheus", "name": metric.name, "metricType": "AverageValue", "metadata": source})
    triggers += [trigger for shift in _shifts(scaling) for trigger in crons(shift, notes)]
    if _shifts(scaling):
        notes.append("The schedule is in UTC. Change each timezone if its times are local.")
    if scaling.tolerance != _TOLERANCE:
        notes.append(
            f"The tolerance of {scaling.tolerance:g} is left out, as older KEDA has no field for it. Set it for the "
            f"cluster with --horizontal-pod-autoscaler-tolerance, which is {_TOLERANCE} by default."
        )
    spec = {"minReplicaCount": scaling.least, "maxReplicaCount": scaling.most}
    if not scaling.least:  # these two act only to and from zero
        spec |= {"pollingInterval": scaling.sync_s, "cooldownPeriod": scaling.idle_s}
        notes.append("At zero replicas, a gateway must hold the requests: a Kubernetes Service does not.")
    spec["advanced"] = {"horizontalPodAutoscalerConfig": {"behavior": _behavior(policy, scaling, {}, notes)}}
    return _file(policy, document | {"spec": target | spec | {"triggers": triggers}}, notes)


def _ray(policy: Policy) -> Exported:
    name, scaling = printable(policy.name) or "pool", _moving(policy)
    notes = [f'Put this under your application in the Serve config. Its deployment must be named "{name}".']
    if scaling is None:
        config: Document = dict.fromkeys(("min_replicas", "max_replicas"), _fixed(policy, notes))
    else:
        config = {
            "min_replicas": scaling.least,
            "max_replicas": scaling.most,
            "initial_replicas": min(max(policy.replicas, scaling.least), scaling.most),
            "target_ongoing_requests": float(rounded_target(policy.in_flight, notes)),
            "look_back_period_s": max(scaling.average_s, _RAY_REPORTS_S + 1),
            "upscale_delay_s": scaling.up_window_s,
            "downscale_delay_s": scaling.down_window_s,
        }
        if not scaling.least:
            config["downscale_to_zero_delay_s"] = scaling.idle_s
        notes += _ray_differences(policy, scaling)
    if policy.slots is None:
        notes.append(f"The plan does not limit a replica's requests, so Ray's limit of 5 is raised to {_NO_LIMIT:,}.")
    deployment = {"name": name, "max_ongoing_requests": policy.slots or _NO_LIMIT, "autoscaling_config": config}
    return _file(policy, {"deployments": [deployment]}, notes)


def _ray_differences(policy: Policy, scaling: Scaling) -> Iterator[str]:
    yield "Ray has delays in place of windows: it moves to its latest count once it has wanted to move for that long."
    yield "Ray has no tolerance, pace or sync period, so it may move sooner and further than was simulated."
    if scaling.rule == "scheduled" or scaling.signal == "rate":
        instead = "the clock" if scaling.rule == "scheduled" else "the request rate"
        yield f"This scales on {decimal(policy.in_flight)} ongoing requests for each replica, and not on {instead}."
    if scaling.rule == "predictive":
        yield "The forecast is left out: Ray's default policy only reacts."
    if shifts := _shifts(scaling):
        times = "; ".join(f"{own.replicas} from {_clock(own.from_s)} to {_clock(own.to_s)}" for own in shifts)
        yield f"The schedule is left out. Raise min_replicas from outside: {times}."
    if scaling.average_s <= _RAY_REPORTS_S:
        yield f"The average is over {_RAY_REPORTS_S + 1} s, not {scaling.average_s} s: replicas report too seldom."
    if not scaling.least:
        yield "The wait before zero starts only when one replica is left, so zero may come later than was simulated."
    if policy.query:
        yield "The query is not used: Ray counts requests itself."


def _file(policy: Policy, document: Document, notes: list[str], more: str = "") -> Exported:
    notes = list(dict.fromkeys(notes))
    head = bullets("Parts of the plan that no autoscaler holds:", policy.beside) + bullets("Notes:", notes)
    return Exported(head + more + as_yaml(document), notes)


def _shifts(scaling: Scaling) -> list[Shift]:
    return [shift for shift in scaling.schedule if shift.replicas]


def _moving(policy: Policy) -> Scaling | None:
    """None too for an empty schedule, which nothing can move."""
    scaling = policy.scaling
    return scaling if scaling and (scaling.rule != "scheduled" or _shifts(scaling)) else None


def _fixed(policy: Policy, notes: list[str]) -> int:
    count = policy.scaling.least if policy.scaling else policy.replicas
    notes.append("The fleet is fixed, so the least and the most replicas are the same.")
    if not count:
        notes.append("An autoscaler cannot hold zero replicas, so this holds 1.")
    return max(1, count)


def _object(version: str, kind: str, policy: Policy, notes: list[str]) -> tuple[Document, Document]:
    """The head of a Kubernetes object, and the start of its spec."""
    name = kubernetes_name(policy.name)
    if name != policy.name:
        notes.append(f'The name is not valid in Kubernetes, so this scales the Deployment "{name}".')
    if policy.slots is not None:
        notes.append(f"The limit of {policy.slots} requests at once for each replica must be set in your gateway.")
    head: Document = {"apiVersion": version, "kind": kind, "metadata": {"name": kubernetes_name(name, _LONGEST_NAME)}}
    return head, {"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}}


def _load_metrics(policy: Policy, scaling: Scaling, notes: list[str]) -> list[Metric]:
    if scaling.rule == "scheduled":
        return []
    query = one_line(policy.query or "")
    # vLLM's rate is an average already.
    averaged = scaling.average_s <= 1 or (not query and scaling.signal == "rate")
    query = query or _vllm_query(policy, scaling, notes)
    target = rounded_target(scaling.target, notes)
    metrics = [
        Metric(scaling.signal, query if averaged else f"avg_over_time({over(query, scaling.average_s)})", target)
    ]
    notes.append("Prometheus sees the signal once in each scrape, so later and more coarsely than was simulated.")
    if scaling.rule == "predictive":
        line = f"predict_linear({over(query, scaling.trend_s)}, {scaling.horizon_s})"
        metrics.append(Metric("forecast", f"clamp_min({line}, 0)", target))
        notes.append(f"A new series is forecast from two points. The simulation waited for {scaling.trend_s / 2:g} s.")
    return metrics


def _vllm_query(policy: Policy, scaling: Scaling, notes: list[str]) -> str:
    deployment = kubernetes_name(policy.name)
    pods = f'{{pod=~"{pod_pattern(deployment)}"}}'
    if has_cut_pod_names(deployment):
        notes.append(
            "Kubernetes cuts the pod names of a Deployment with so long a name. If another one's name starts the same "
            "way, the query may count its pods too; then give a query on a label of your own."
        )
    notes.append("The query finds vLLM's metrics by their pod label, in any namespace. Check that it returns a value.")
    if policy.slots is not None:
        notes.append("vLLM's metrics miss the requests that wait in a gateway. Give a query on the gateway's own.")
    if not scaling.least:
        notes.append("At zero replicas vLLM has no metrics, so load cannot wake the pool. Give a query on a gateway's.")
    if scaling.signal == "in-flight":
        return f"sum(vllm:num_requests_running{pods}) + sum(vllm:num_requests_waiting{pods})"
    notes.append("vLLM counts requests as they finish, so in overload its rate is below the rate of arrivals.")
    if scaling.average_s < _SHORTEST_RATE_S:
        notes.append(f"The rate is over {_SHORTEST_RATE_S} s, not {scaling.average_s} s, to span two scrapes or more.")
    return f"sum(rate(vllm:request_success_total{pods}[{max(scaling.average_s, _SHORTEST_RATE_S)}s]))"


def _behavior(policy: Policy, scaling: Scaling, tolerance: Document, notes: list[str]) -> Document:
    if scaling.sync_s != _SYNC_S:
        notes.append(
            f"The sync period of {scaling.sync_s} s can be set only for the cluster, with "
            f"--horizontal-pod-autoscaler-sync-period, which is {_SYNC_S} s by default."
        )
    if policy.replicas > max(1, scaling.least):
        notes.append(f"The plan starts with {policy.replicas} replicas. Set that in the Deployment.")
    return {
        "scaleUp": scaling_rules("up", scaling.up_window_s, scaling.up_pace, notes) | tolerance,
        "scaleDown": scaling_rules("down", scaling.down_window_s, scaling.down_pace, notes) | tolerance,
    }


def _clock(time_s: float) -> str:
    return "{:02}:{:02}".format(*divmod(int(time_s % DAY_S // 60), 60))


FORMATS: dict[str, Callable[[Policy], Exported]] = {"hpa": _hpa, "keda": _keda, "ray_serve": _ray}
