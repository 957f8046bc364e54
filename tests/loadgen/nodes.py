"""Real Ray nodes, each with its own network, processes and monotonic clock. No route leads out of their network."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.gateways import until

HEAD = "10.77.0.1"
LIFETIME_S = 1800
_BIN = Path(sys.executable).parent
_NAMESPACES = ["--net", "--pid", "--mount", "--time"]
_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "false",
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # as docs/reference/load.md advises for a head
}


def can_make_nodes():
    """Returns whether this machine has the tools and the rights to make namespaces."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    return subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"], capture_output=True).returncode == 0


class Node:
    """A set of namespaces that stands for one machine. Stopping it ends every process in it."""

    def __init__(self, number, folder, head=None):
        self.address = f"10.77.0.{number}"
        self.folder = folder
        flags = ["--fork", "--kill-child", "--mount-proc", f"--monotonic={1000 * number}"]
        self._holder = subprocess.Popen(["unshare", *_NAMESPACES, *flags, "sleep", str(LIFETIME_S)])
        [self.pid] = until(self._sleeping_children)
        if head:
            head.ip(f"link add node{number} type veth peer name eth0 netns {self.pid}")
            head.ip(f"link set node{number} master eth0 up")
        else:
            self.ip("link add eth0 address 02:00:00:00:00:01 type bridge")
        for line in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            self.ip(line)
        assert self.start("mount", "-t", "tmpfs", "tmpfs", folder).wait() == 0

    def _sleeping_children(self):
        return [child.pid for child in psutil.Process(self._holder.pid).children() if child.name() == "sleep"]

    def ip(self, line):
        """Runs an `ip` command in the node's network."""
        subprocess.run(["nsenter", "-t", str(self.pid), "--net", "ip", *line.split()], check=True)

    def start(self, *command, **options):
        """Starts a command in the node, and returns its process."""
        env = os.environ | _RAY_ENVIRONMENT | {"RAY_TMPDIR": self.folder, "PATH": f"{_BIN}:{os.environ['PATH']}"}
        inside = ["nsenter", "-t", str(self.pid), *_NAMESPACES, f"--wd={Path.cwd()}", *map(str, command)]
        return subprocess.Popen(inside, env=env, text=True, **options)

    def start_ray(self, *flags):
        usual = ["--disable-usage-stats", f"--node-ip-address={self.address}", "--object-store-memory=100000000"]
        return self.start("ray", "start", *usual, *flags, stdout=subprocess.DEVNULL)

    def stop(self):
        self._holder.kill()
        self._holder.wait()


class Cluster:
    """A Ray cluster with a head that only coordinates, and two nodes of one CPU each."""

    def __init__(self, stack):
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="n"))  # short, for the sockets in it
        self.head = Node(1, folder)
        stack.callback(self.head.stop)
        flags = "--head", "--num-cpus=0", "--include-dashboard=false", "--ray-client-server-port=10001"
        assert self.head.start_ray(*flags).wait(120) == 0
        self.nodes = []
        for number in (2, 3):
            node = Node(number, folder, self.head)
            stack.callback(node.stop)
            self.nodes.append(node)
        joining = [node.start_ray(f"--address={HEAD}:6379", "--num-cpus=1") for node in self.nodes]
        assert [process.wait(120) for process in joining] == [0, 0]
