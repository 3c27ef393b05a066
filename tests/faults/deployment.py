"""Two replicas of every service as processes, with TLS and tokens, on a real Postgres and a real API server."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from moorage.client import Client
from moorage_sandbox.children import stopped_with_owner
from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.host import free_ports
from moorage_sandbox.nodes import gke_nodes
from moorage_sandbox.postgres import Postgres
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.commands import MOORAGE, ROOT, environment, eventually, fetch, succeed
from tests.support.secrets import Secrets

SERVICES = ("ledger", "placement", "admission", "k8s")
WORK_DONE = {"ledger": "moorage_ledger_commits_total", "placement": "moorage_placement_answers_total"}
NODES = 8


class Replica:
    def __init__(self, deployment, service, number):
        self.service, self.name = service, f"{service}-{number}"
        self.grpc, self.peers, self.http = (f"127.0.0.1:{port}" for port in free_ports(3))
        self.log = deployment.folder / f"{self.name}.log"
        self._deployment, self._running = deployment, ExitStack()
        self.process = None

    def start(self):
        command, env = self._deployment.command_of(self)
        log = self._running.enter_context(self.log.open("a"))
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log, env=env, cwd=ROOT)
        self._running.enter_context(stopped_with_owner(self.process))

    def stop(self, how=signal.SIGKILL):
        if self.process:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(how)
            self.process.wait(timeout=60)
        self._running.close()

    def fetch(self, path):
        """None unless it answers 200."""
        try:
            status, text = fetch(
                f"https://{self.http}{path}", self._deployment.secrets.ca, self._deployment.secrets.admin
            )
        except OSError:
            return None
        return text if status == 200 else None

    def wait_until_ready(self):
        eventually(lambda: self.process.poll() is not None or self.fetch("/readyz"), 180)
        assert self.process.poll() is None, f"{self.name} exited: {self.log.read_text()[-2000:]}"

    @property
    def leads(self):
        return f"moorage_{self.service}_leader 1.0" in (self.fetch("/metrics") or "")

    def logged(self):
        return [json.loads(line) for line in self.log.read_text().splitlines()]


class Deployment:
    def __init__(self, folder, stack, checks_epoch):
        self.folder, self._stack, self._checks_epoch = folder, stack, checks_epoch
        self.secrets = Secrets(folder / "secrets")
        self.postgres = stack.enter_context(Postgres(folder / "postgres"))
        self.cluster = stack.enter_context(ControlPlane(folder / "kubernetes"))
        succeed("install", "--kubeconfig", self.cluster.kubeconfig)
        self.cluster.add_nodes(gke_nodes(1, 2, NODES // 2))
        self.replicas = {service: [Replica(self, service, number) for number in (1, 2)] for service in SERVICES}

    def everyone(self):
        return [each for replicas in self.replicas.values() for each in replicas]

    def command_of(self, replica):
        def peers(service):
            return f"--{service}={','.join(each.peers for each in self.replicas[service])}"

        listeners = [f"--listen={replica.grpc}", f"--peer-listen={replica.peers}"]
        flags = {
            "admission": [*listeners, peers("placement"), peers("ledger")],
            "k8s": [f"--kubeconfig={adapter_kubeconfig(self.cluster)}", peers("admission")],
        }.get(replica.service, listeners)
        broken = replica.service == "ledger" and not self._checks_epoch
        program = [sys.executable, "-m", "tests.faults.careless_ledger"] if broken else [MOORAGE]
        secure = [*self.secrets.flags, f"--http={replica.http}"]
        return [*program, "serve", replica.service, *flags, *secure], environment(
            MOORAGE_DATABASE_URL=self.postgres.url
        )

    def client(self, service="admission", **options):
        addresses = ",".join(each.grpc for each in self.replicas[service])
        options = {"retry_s": 180, "timeout_s": 30, "token": self.secrets.admin, "ca": self.secrets.ca} | options
        return self._stack.enter_context(Client(addresses, **options))

    def leader(self, service):
        return eventually(lambda: next((each for each in self.replicas[service] if each.leads), None))

    def in_use(self, service):
        """The replica that does the work, under load."""
        if service not in WORK_DONE:
            return self.leader(service)

        def work(replica):
            return [line for line in (replica.fetch("/metrics") or "").splitlines() if WORK_DONE[service] in line]

        before = {each: work(each) for each in self.replicas[service]}
        return eventually(lambda: next((each for each in before if work(each) != before[each]), None))


@contextmanager
def deployed(folder, checks_epoch=True):
    with ExitStack() as stack:
        deployment = Deployment(folder, stack, checks_epoch)
        # Each starts before what it needs.
        for replica in reversed(deployment.everyone()):
            stack.callback(replica.stop)
            replica.start()
        for replica in deployment.everyone():
            replica.wait_until_ready()
        yield deployment
