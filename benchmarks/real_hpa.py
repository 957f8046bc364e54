"""Gives Kubernetes' own HPA controller and our model of it the same signals, and compares every decision.

    micromamba create -y -p FOLDER -c conda-forge kubernetes-server etcd
    python -m benchmarks.real_hpa FOLDER/bin

It starts etcd, the API server and the HPA controller on loopback, with no nodes, applies the files that we export, and
serves their external metrics itself. It takes about 3 minutes, and needs the dev extra and Kubernetes 1.33 or later.

The model runs free: it is never told the real count, so one difference may bring more. A few are to be expected. When a
window or a period ends within milliseconds of a sync, the real controller's own delays decide which came first.
"""

import contextlib
import http.client
import json
import random
import secrets
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from base64 import b64encode
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

from trilemma.capacity.autoscalers import AUTOSCALER_EXPORTERS
from trilemma.policy.autoscaling import Autoscaler, AutoscalerConfig, AutoscalerPolicy, ScalingPolicy, ScheduledMinimum

HOST = "127.0.0.1"
SYNC_S = 2
SYNCS = 60
START_REPLICAS = 10
METRICS = "external.metrics.k8s.io"
DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
HPAS = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers"

# Kubernetes' defaults, with 2 s for each 15 s.
DEFAULT = AutoscalerConfig(
    min_replicas=1,
    max_replicas=200,
    target=10,
    sync_s=SYNC_S,
    average_s=1,
    down_window_s=20 * SYNC_S,
    up_policy=ScalingPolicy(4, 1.0, SYNC_S),
    down_policy=ScalingPolicy(0, 1.0, SYNC_S),
)
SETTINGS = {
    "default": DEFAULT,
    "slow": replace(
        DEFAULT, up_window_s=6, down_window_s=10, up_policy=ScalingPolicy(3, 0, 8), down_policy=ScalingPolicy(2, 0.2, 6)
    ),
    "percent": replace(
        DEFAULT, down_window_s=0, up_policy=ScalingPolicy(0, 0.1, 2), down_policy=ScalingPolicy(0, 0.8, 12)
    ),
    "uneven": replace(
        DEFAULT, down_window_s=0, up_policy=ScalingPolicy(5, 0, 20), down_policy=ScalingPolicy(2, 0, 4), tolerance=0.03
    ),
    "shift": replace(
        DEFAULT, min_replicas=3, max_replicas=40, down_window_s=4, schedule=(ScheduledMinimum(25, 7, 21),)
    ),
    "no-down": replace(
        DEFAULT,
        down_window_s=0,
        down_policy=ScalingPolicy(0, 0, 15),
        up_policy=ScalingPolicy(1, 0.5, 5),
        tolerance=0.25,
    ),
}


def signals():
    """Returns the requests in flight at each sync, for several shapes of load. At the start, 100 is on target."""
    rng = random.Random(2)
    return {
        "step": [100] * 3 + [1000] * 27 + [100] * 30,
        "ramp": [100 + 20 * min(sync, SYNCS - sync) for sync in range(SYNCS)],
        "noise": [round(100 * rng.uniform(1 - spread, 1 + spread), 1) for spread in [0.09] * 20 + [0.3] * 40],
        "edge": [100, 110, 90] * 4 + [500] * 24 + [550, 450] * 3 + [551] * 18,  # exactly on the tolerance
        "drop": [500] * 24 + [0] * 26 + [300] * 10,
        "wild": [rng.randrange(600) for _ in range(SYNCS)],
    }


@dataclass
class Case:
    """One autoscaler's settings and signal, and what the real controller did with them."""

    scaling: AutoscalerConfig
    signal: list[float]
    times: list[float] = field(default_factory=list)  # of each sync
    counts: list[int] = field(default_factory=list)  # as each sync found it, so the decision of the one before

    def modelled(self, times):
        """Returns our model's decision at each of these sync times."""
        model = Autoscaler(self.scaling, START_REPLICAS)
        decisions = []
        for now_s, in_flight in zip(times, self.signal, strict=False):
            model.observe(now_s, in_flight)
            decisions.append(model.decide(now_s))
        return decisions

    def margin_s(self, sync):
        """Returns how near a sync came to the end of a window or a period."""
        scaling = self.scaling
        spans_s = (scaling.up_window_s, scaling.down_window_s, scaling.up_policy.period_s, scaling.down_policy.period_s)
        ends_s = [start_s + span_s for start_s in self.times[:sync] for span_s in spans_s]
        return min((abs(self.times[sync] - end_s) for end_s in ends_s), default=SYNC_S)


class KubernetesApi:
    """A small client of the API server that this benchmark starts."""

    def __init__(self, port, token, authority):
        self.port = port
        self.token = token
        self.tls = ssl.create_default_context()
        authority.configure_trust(self.tls)

    @contextlib.contextmanager
    def open(self, method, path, body=None, timeout_s=20):
        """Sends a request, and yields the reply. A body that is text is sent as YAML."""
        if method == "PATCH":
            content_type = "application/merge-patch+json"
        elif isinstance(body, str):
            content_type = "application/yaml"
        else:
            content_type = "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        connection = http.client.HTTPSConnection(HOST, self.port, context=self.tls, timeout=timeout_s)
        with contextlib.closing(connection):
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            reply = connection.getresponse()
            if reply.status >= 300:
                raise OSError(f"{method} {path}: {reply.read().decode()}")
            yield reply

    def call(self, method, path, body=None):
        """Sends a request, and returns the reply's JSON."""
        with self.open(method, path, body) as reply:
            return json.load(reply)

    def create(self, path, body):
        """Creates an object. The server refuses unknown fields."""
        return self.call("POST", f"{path}?fieldValidation=Strict", body)

    def wait_for(self, path):
        """Waits up to 90 seconds for a path to answer."""
        deadline = time.monotonic() + 90
        while True:
            try:
                with self.open("GET", path):
                    return
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)


def free_ports(count):
    """Returns distinct loopback ports that are free now."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(program, folder, flags):
    """Runs a program during the block, and prints its log if it ends early."""
    log = folder / f"{program.name}.log"
    with log.open("w") as out:
        # With no environment, it finds no proxy, and no cluster of whoever runs this.
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        process = subprocess.Popen([program, *arguments], stdout=out, stderr=out, cwd=folder, env={})
    try:
        yield
    finally:
        if process.poll() is not None:
            print(f"{program.name} ended early:\n{log.read_text()[-2000:]}", file=sys.stderr)
        process.kill()
        process.wait()


@contextlib.contextmanager
def cluster(binaries, authority):
    """Runs etcd and an API server. Yields a client, and a function that starts the HPA controller."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port, client_port, peer_port = free_ports(3)
        client = f"http://{HOST}:{client_port}"
        peer = f"http://{HOST}:{peer_port}"
        token = secrets.token_hex()
        certificate = authority.issue_cert(HOST)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        certificate.private_key_pem.write_to_path(folder / "key.pem")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://{HOST}:{port}", "certificate-authority": "ca.pem"}
        config = {
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "current-context": "local",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        feature_gates = {"feature-gates": "HPAConfigurableTolerance=true"}
        etcd = {
            "data-dir": "etcd",
            "listen-client-urls": client,
            "advertise-client-urls": client,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        }
        apiserver = {
            "etcd-servers": client,
            "bind-address": HOST,
            "advertise-address": HOST,
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "tls-cert-file": "cert.pem",
            "tls-private-key-file": "key.pem",
            "anonymous-auth": "false",
            "token-auth-file": "tokens.csv",
            "service-account-issuer": server["server"],
            "service-account-key-file": "key.pem",
            "service-account-signing-key-file": "key.pem",
            "service-cluster-ip-range": "127.1.0.0/24",
        }
        controller = {
            "kubeconfig": "kubeconfig",
            "secure-port": 0,  # it listens nowhere
            "leader-elect": "false",
            "controllers": "horizontal-pod-autoscaler-controller",
            "horizontal-pod-autoscaler-sync-period": f"{SYNC_S}s",
            "kube-api-qps": 500,
            "kube-api-burst": 500,
        }
        stack.enter_context(running(binaries / "etcd", folder, etcd))
        stack.enter_context(running(binaries / "kube-apiserver", folder, apiserver | feature_gates))
        api = KubernetesApi(port, token, authority)
        api.wait_for("/readyz")

        def start_controller():
            stack.enter_context(running(binaries / "kube-controller-manager", folder, controller | feature_gates))

        yield api, start_controller


@contextlib.contextmanager
def serving_metrics(api, authority, cases):
    """Serves each case's signal as an external metric, and notes the time and the replica count of each sync."""

    def read_metric(metric):
        if metric.endswith("-shift-1"):
            case = cases[metric.removesuffix("-shift-1")]
            (shift,) = case.scaling.schedule
            return shift.replicas if shift.covers(case.times[-1] - case.times[0]) else 0
        name = metric.removesuffix("-in-flight")
        case = cases[name]
        case.counts.append(api.call("GET", f"{DEPLOYMENTS}/{name}")["spec"]["replicas"])
        case.times.append(time.monotonic())
        return case.signal[min(len(case.times), SYNCS) - 1]

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            path = self.path.partition("?")[0]
            version = f"{METRICS}/v1beta1"
            if path == f"/apis/{version}":
                resource = {"name": "any", "namespaced": True, "kind": "ExternalMetricValueList", "verbs": ["get"]}
                self.send_json({"kind": "APIResourceList", "groupVersion": version, "resources": [resource]})
            elif "/namespaces/" in path:
                metric = path.rpartition("/")[2]
                item = {"metricName": metric, "value": str(read_metric(metric))}
                self.send_json({"apiVersion": version, "kind": "ExternalMetricValueList", "items": [item]})
            else:
                self.send_error(404)

        def send_json(self, document):
            body = json.dumps(document).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("metrics.default.svc").configure_cert(tls)
    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            api.wait_for("/api/v1/namespaces/default")
            service = {"metadata": {"name": "metrics"}, "spec": {"type": "ExternalName", "externalName": HOST}}
            api.create("/api/v1/namespaces/default/services", service)
            spec = {
                "group": METRICS,
                "version": "v1beta1",
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
                "service": {"namespace": "default", "name": "metrics", "port": server.server_port},
                "caBundle": b64encode(authority.cert_pem.bytes()).decode(),
            }
            registered = {"metadata": {"name": f"v1beta1.{METRICS}"}, "spec": spec}
            api.create("/apis/apiregistration.k8s.io/v1/apiservices", registered)
            api.wait_for(f"/apis/{METRICS}/v1beta1")
            yield
        finally:
            server.shutdown()


def keep_status(api):
    """Copies each deployment's wanted replicas into its status.

    The HPA divides by the replicas that exist, and this cluster has no controllers that make pods.
    """
    ended = contextlib.suppress(OSError, http.client.HTTPException)
    with ended, api.open("GET", f"{DEPLOYMENTS}?watch=1", timeout_s=None) as events:
        for line in events:
            deployment = json.loads(line)["object"]
            name = deployment["metadata"]["name"]
            replicas = deployment["spec"]["replicas"]
            if replicas != deployment["status"].get("replicas"):
                api.call("PATCH", f"{DEPLOYMENTS}/{name}/status", {"status": {"replicas": replicas}})


def apply(api, name, scaling):
    """Creates a deployment, and the HPA that Trilemma exports for it."""
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "none", "image": "none"}]}}
    spec = {"replicas": START_REPLICAS, "selector": {"matchLabels": labels}, "template": template}
    api.create(DEPLOYMENTS, {"metadata": {"name": name}, "spec": spec})
    api.call("PATCH", f"{DEPLOYMENTS}/{name}/status", {"status": {"replicas": START_REPLICAS}})
    policy = AutoscalerPolicy(
        name=name,
        scaling=scaling,
        replicas=START_REPLICAS,
        slots=None,
        in_flight=scaling.target,
        query=None,
        prometheus="none",
        notes=(),
    )
    api.create(HPAS, AUTOSCALER_EXPORTERS["hpa"](policy).text)


def differences(first, second):
    """Returns the positions at which two lists of replica counts differ."""
    return [position for position, (a, b) in enumerate(zip(first, second, strict=False)) if a != b]


def report(cases):
    """Prints how many decisions agree.

    The model decides once at the real times of the syncs, and once at exact multiples of the period, as it does in a
    simulation.
    """
    agreed = 0
    agreed_at_exact_times = 0
    moves = 0
    for name, case in cases.items():
        real = case.counts[1 : SYNCS + 1]
        ours = case.modelled(time_s - case.times[0] for time_s in case.times)
        ours_at_exact_times = case.modelled(range(0, SYNCS * SYNC_S, SYNC_S))
        differing = differences(real, ours)
        agreed += SYNCS - len(differing)
        agreed_at_exact_times += SYNCS - len(differences(real, ours_at_exact_times))
        moves += len(differences(real, case.counts))
        if differing:
            first = differing[0]
            margin_ms = 1000 * case.margin_s(first)
            print(f"{name} differs at sync {first}, {margin_ms:.1f} ms from a window's or period's end")
            print(f"  real {real[first:]}\n  ours {ours[first:]}")
    decisions = SYNCS * len(cases)
    print(f"{agreed} of {decisions} decisions agree, in {len(cases)} cases. The real count moved {moves} times.")
    print(f"With the model's syncs exactly {SYNC_S} s apart, {agreed_at_exact_times} agree.")


def main(binaries):
    """Runs every setting with every signal, and prints the comparison."""
    cases = {
        f"{setting}-{shape}": Case(scaling, signal)
        for setting, scaling in SETTINGS.items()
        for shape, signal in signals().items()
    }
    authority = trustme.CA()
    with cluster(binaries, authority) as (api, start_controller), serving_metrics(api, authority, cases):
        print("Kubernetes", api.call("GET", "/version")["gitVersion"])
        threading.Thread(target=keep_status, args=(api,), daemon=True).start()
        start_controller()
        for name, case in cases.items():
            apply(api, name, case.scaling)
            time.sleep(0.25)  # so that they do not all sync at once
        deadline = time.monotonic() + 2 * SYNCS * SYNC_S
        while any(len(case.times) <= SYNCS for case in cases.values()):
            if time.monotonic() > deadline:
                sys.exit("The controller did not ask for the metrics in time.")
            time.sleep(1)
    report(cases)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
