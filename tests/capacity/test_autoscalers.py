"""Exported policies, held against the schemas of Kubernetes, KEDA and Ray Serve. Nothing is started."""

import functools
import os
import random
import re
import warnings
from dataclasses import replace

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObject
from hypothesis import given, settings
from hypothesis import strategies as st

from trilemma.capacity.autoscalers import AUTOSCALER_EXPORTERS
from trilemma.policy.autoscaling import DAY_S, AutoscalerConfig, AutoscalerPolicy, ScalingPolicy, ScheduledMinimum

HOUR = 3600
NIGHT = ScheduledMinimum(6, 22 * HOUR, 6.5 * HOUR)
NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
HOSTILE = ["", "-", "no", "1e3", 'a"\nkind: Secret', "a\n---\nb: 1", "x\x85y: 1\u2028z: 2", "\ud800😀\x1b", "a." * 200]


def policy(*, fixed=False, name="chat", replicas=2, slots=None, query=None, notes=(), **scaling):
    return AutoscalerPolicy(
        name=name,
        scaling=None
        if fixed
        else AutoscalerConfig(**{"min_replicas": 2, "max_replicas": 20, "target": 12.5} | scaling),
        replicas=replicas,
        slots=slots,
        in_flight=9.5,
        query=query,
        prometheus="http://prometheus.example:9090",
        notes=notes,
    )


def check_behavior(behavior):
    """The API server's limits, which its schema gives only in words."""
    for rules in behavior.values():
        assert 0 <= rules["stabilizationWindowSeconds"] <= 3600
        assert all(pace["value"] > 0 and 0 < pace["periodSeconds"] <= 1800 for pace in rules.get("policies", []))


def check_hpa(document, version="1.33"):
    kubernetes_validate.validate(document, version, strict=True)
    assert 1 <= document["spec"]["minReplicas"] <= document["spec"]["maxReplicas"]
    check_behavior(document["spec"].get("behavior", {}))


def check_keda(document):
    # The models drop unknown keys, so the document must come back whole.
    if ScaledObject.model_validate(document).model_dump(mode="json", by_alias=True, exclude_unset=True) != document:
        raise ValueError("not all in KEDA's schema")
    spec = document["spec"]
    assert spec["triggers"]
    crons = [trigger["metadata"] for trigger in spec["triggers"] if trigger["type"] == "cron"]
    assert all(cron["start"] != cron["end"] for cron in crons)
    if "advanced" in spec:
        check_behavior(spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"])


@functools.cache
def ray_models():
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of Ray's own use of pydantic
        from ray.serve.config import AutoscalingConfig
        from ray.serve.schema import DeploymentSchema

    return DeploymentSchema, AutoscalingConfig


def check_ray(document):
    (deployment,) = document["deployments"]
    for model, fields in zip(ray_models(), (deployment, deployment["autoscaling_config"]), strict=True):
        if unknown := set(fields) - set(model.model_fields):  # Ray would ignore them
            raise ValueError(f"not in Ray's schema: {unknown}")
        with warnings.catch_warnings(action="error", category=FutureWarning):  # what a later Ray will refuse
            model(**fields)


CHECKS = {"hpa": check_hpa, "keda": check_keda, "ray_serve": check_ray}


def export(form, exported):
    text, notes = AUTOSCALER_EXPORTERS[form](exported)
    document = yaml.safe_load(text.encode())
    CHECKS[form](document)
    head = "".join(line[1:] for line in text.splitlines() if line.startswith("#"))
    assert all("".join(note.split()) in "".join(head.split()) for note in notes)
    return document, " ".join(notes), text


@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        ("hpa", "stabilizationWindowSeconds", "stabilisationWindowSeconds"),
        ("hpa", "maxReplicas: 20", 'maxReplicas: "many"'),
        ("keda", "stabilizationWindowSeconds", "stabilisationWindowSeconds"),
        ("keda", "maxReplicaCount", "max_replica_count"),
        ("keda", 'threshold: "12.5"', "threshold: 12.5"),
        ("ray_serve", "upscale_delay_s", "up_delay_s"),
        ("ray_serve", "max_ongoing_requests", "max_requests"),
        ("ray_serve", "max_replicas: 20", "max_replicas: 1"),
    ],
)
def test_each_validator_refuses_a_wrong_document(form, right, wrong):
    *_, text = export(form, policy())
    with pytest.raises((ValueError, kubernetes_validate.ValidationError)):
        CHECKS[form](yaml.safe_load(text.replace(right, wrong)))


def test_an_hpa_holds_the_policy():
    exported = policy(
        up_window_s=30, down_window_s=600, up_policy=ScalingPolicy(2, 0.5, 60), down_policy=ScalingPolicy(0, 0, 15)
    )
    document, _, text = export("hpa", exported)
    check_hpa(document, "1.25")
    spec = document["spec"]
    assert (spec["scaleTargetRef"]["name"], spec["minReplicas"], spec["maxReplicas"]) == ("chat", 2, 20)
    assert [metric["external"] for metric in spec["metrics"]] == [
        {"metric": {"name": "chat-in-flight"}, "target": {"type": "AverageValue", "averageValue": "12.5"}}
    ]
    paces = [{"type": "Pods", "value": 2, "periodSeconds": 60}, {"type": "Percent", "value": 50, "periodSeconds": 60}]
    assert spec["behavior"] == {
        "scaleUp": {"stabilizationWindowSeconds": 30, "selectPolicy": "Max", "policies": paces},
        "scaleDown": {"stabilizationWindowSeconds": 600, "selectPolicy": "Disabled"},
    }
    assert "# chat-in-flight: avg_over_time((sum(vllm:num_requests_running{" in text


def pod_names(deployment, draws):
    """As Kubernetes' controllers and its API server make them, for hashes of every length."""
    alphabet = "bcdfghjklmnpqrstvwxz2456789"
    for digits in range(1, 11):
        number = str(draws.randrange(10 ** (digits - 1), min(10**digits, 2**32)))
        template_hash = "".join(alphabet[ord(digit) % len(alphabet)] for digit in number)
        replica_set = f"{deployment[: 252 - len(template_hash)]}-{template_hash}"
        yield f"{replica_set}-"[:58] + "".join(draws.choices(alphabet, k=5))


@pytest.mark.slow
def test_the_query_finds_the_pods_of_a_deployment_with_a_name_of_any_length():
    draws = random.Random(0)
    for length in range(1, 254):
        name = ("chat.v2-llama" * 20)[: length - 1] + "a"
        document, notes, _ = export("keda", policy(name=name))
        pattern = re.search('pod=~"([^"]+)"', document["spec"]["triggers"][0]["metadata"]["query"])[1]
        assert all(re.fullmatch(pattern, pod) for pod in pod_names(name, draws)), name
        neighbours = [f"{name}-alt", f"{name}-canary", f"{name}s", name.replace(".", "x", 1) + "o", f"x{name}"]
        strays = [pod for other in neighbours for pod in pod_names(other, draws) if re.fullmatch(pattern, pod)]
        if length <= 55:
            assert not strays
        if strays:
            assert "cuts the pod names" in notes


def test_an_hpa_takes_a_tolerance_and_a_schedule():
    document, _, text = export("hpa", policy(rule="scheduled", schedule=(NIGHT,), tolerance=0.05))
    assert [rules["tolerance"] for rules in document["spec"]["behavior"].values()] == ["0.05", "0.05"]
    assert [metric["external"]["target"]["averageValue"] for metric in document["spec"]["metrics"]] == ["1"]
    assert "# chat-shift-1: vector(6 * ((time() - 79200) % 86400 < bool 30600))\n" in text


def test_keda_holds_a_forecast_a_schedule_and_zero():
    query = 'sum(\n  open{path="/a#b"} # at the gateway\n)'
    spec = export("keda", policy(rule="predictive", min_replicas=0, idle_s=900, schedule=(NIGHT,), query=query))[0][
        "spec"
    ]
    assert (spec["minReplicaCount"], spec["pollingInterval"], spec["cooldownPeriod"]) == (0, 15, 900)
    average, forecast, night = (trigger["metadata"] for trigger in spec["triggers"])
    assert average["query"] == 'avg_over_time((sum( open{path="/a#b"} ))[30s:5s])'
    assert forecast["query"] == 'clamp_min(predict_linear((sum( open{path="/a#b"} ))[300s:5s], 120), 0)'
    assert night == {"timezone": "Etc/UTC", "start": "0 22 * * *", "end": "30 6 * * *", "desiredReplicas": "6"}


@pytest.mark.parametrize(
    ("shift", "spans"),
    [
        (ScheduledMinimum(3, 90, 100), [("1 0", "2 0")]),
        (ScheduledMinimum(3, 23 * HOUR, DAY_S), [("0 23", "0 0")]),
        (ScheduledMinimum(3, HOUR, HOUR), [("0 0", "0 12"), ("0 12", "0 0")]),
    ],
)
def test_cron_covers_all_of_a_shift(shift, spans):
    triggers = export("keda", policy(rule="scheduled", schedule=(shift,)))[0]["spec"]["triggers"]
    assert [(cron["metadata"]["start"][:-6], cron["metadata"]["end"][:-6]) for cron in triggers] == spans


def test_ray_holds_the_policy():
    document, *_ = export(
        "ray_serve", policy(name="LLMServer:chat", signal="rate", min_replicas=0, idle_s=900, slots=32)
    )
    config = {
        "min_replicas": 0,
        "max_replicas": 20,
        "initial_replicas": 2,
        "target_ongoing_requests": 9.5,
        "look_back_period_s": 30,
        "upscale_delay_s": 0,
        "downscale_delay_s": 300,
        "downscale_to_zero_delay_s": 900,
    }
    deployment = {"name": "LLMServer:chat", "max_ongoing_requests": 32, "autoscaling_config": config}
    assert document == {"deployments": [deployment]}


@pytest.mark.parametrize("form", AUTOSCALER_EXPORTERS)
def test_a_fixed_fleet_cannot_move(form):
    *_, text = export(form, policy(fixed=True, replicas=7, notes=("Keep 2 replicas warm.",)))
    assert re.findall(r"(min|max)_?[rR]eplica\w+: (\d+)", text) == [("min", "7"), ("max", "7")]
    assert text.splitlines()[1] == "# - Keep 2 replicas warm."


@pytest.mark.parametrize(
    ("forms", "change", "words"),
    [
        ("hpa", {"min_replicas": 0}, "keeps 1 replica"),
        ("hpa", {"tolerance": 0.2}, "Kubernetes 1.33"),
        ("keda", {"tolerance": 0.2}, "tolerance of 0.2 is left out"),
        ("keda", {"min_replicas": 0}, "cannot wake the pool"),
        ("keda", {"schedule": (ScheduledMinimum(3, 90, 100),)}, "widened"),
        ("hpa keda", {"schedule": (NIGHT,)}, "UTC"),
        ("hpa keda", {"sync_s": 5}, "sync period of 5 s"),
        ("hpa keda", {"slots": 8}, "wait in a gateway"),
        ("hpa keda", {"signal": "rate"}, "as they finish"),
        ("hpa keda", {"replicas": 5}, "starts with 5"),
        ("hpa keda", {"name": "My Chat"}, '"my-chat"'),
        ("hpa keda", {"target": 0.0123}, "rounded to 0.012"),
        ("hpa keda", {"down_window_s": 2 * HOUR}, "cut to 3600 s"),
        ("hpa keda", {"up_policy": ScalingPolicy(1, 0, HOUR)}, "period is 1800 s"),
        ("hpa keda", {"down_policy": ScalingPolicy(0, 0.333, 60)}, "rounded to 33%"),
        ("ray_serve", {"rule": "predictive"}, "forecast is left out"),
        ("ray_serve", {"schedule": (NIGHT,)}, "6 from 22:00 to 06:30"),
        ("ray_serve", {"signal": "rate"}, "not on the request rate"),
        ("ray_serve", {"average_s": 5}, "over 11 s"),
        ("ray_serve", {"query": "up"}, "query is not used"),
    ],
)
def test_what_differs_is_noted_only_then(forms, change, words):
    for form in forms.split():
        assert words in export(form, policy(**change))[1]
        assert words not in " ".join(AUTOSCALER_EXPORTERS[form](policy()).notes)


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
def test_text_stays_text(text):
    exported = replace(policy(name=text, query=f"up{text}", notes=(text,)), prometheus=text)
    assert list(export("hpa", exported)[0]) == ["apiVersion", "kind", "metadata", "spec"]
    assert list(export("ray_serve", exported)[0]) == ["deployments"]
    (trigger,) = export("keda", exported)[0]["spec"]["triggers"]
    assert trigger["metadata"]["serverAddress"] == text.replace("\ud800", "?")


@pytest.mark.parametrize("name", ["y", "1e3", "0o7"])
def test_a_name_is_quoted_even_where_only_kubernetes_would_misread_it(name):
    assert f'name: "{name}"' in export("hpa", policy(name=name))[2]


texts = st.text() | st.sampled_from(HOSTILE)
seconds = st.integers(0, 2 * HOUR)
paces = st.builds(ScalingPolicy, st.integers(0, 50), st.floats(0, 10), seconds)
shifts = st.builds(ScheduledMinimum, st.integers(0, 50), st.floats(0, DAY_S), st.floats(0, DAY_S))
scalings = st.builds(
    AutoscalerConfig,
    rule=st.sampled_from(["reactive", "predictive", "scheduled"]),
    min_replicas=st.integers(0, 5),
    max_replicas=st.integers(5, 1000),
    signal=st.sampled_from(["in-flight", "rate"]),
    target=st.floats(1e-6, 1e6),
    sync_s=st.integers(1, 120),
    tolerance=st.floats(0, 1),
    average_s=st.integers(1, HOUR),
    up_window_s=seconds,
    down_window_s=seconds,
    up_policy=paces,
    down_policy=paces,
    schedule=st.lists(shifts, max_size=3).map(tuple),
    trend_s=st.integers(2, HOUR),
    horizon_s=seconds,
    idle_s=seconds,
)
policies = st.builds(
    AutoscalerPolicy,
    name=texts,
    scaling=st.one_of(scalings, st.none()),
    replicas=st.integers(0, 2000),
    slots=st.none() | st.integers(1, 512),
    in_flight=st.floats(1e-6, 1e6),
    query=st.none() | texts,
    prometheus=texts,
    notes=st.lists(texts, max_size=2).map(tuple),
)


@pytest.mark.slow
@settings(max_examples=60)
@given(policies)
def test_any_policy_makes_valid_files(exported):
    export("ray_serve", exported)
    for form in ("hpa", "keda"):
        document, *_ = export(form, exported)
        for name, longest in ((document["metadata"]["name"], 54), (document["spec"]["scaleTargetRef"]["name"], 253)):
            assert NAME.fullmatch(name)
            assert len(name) <= longest
