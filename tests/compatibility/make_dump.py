"""Fills a database through this version's command line, and keeps its dump for later versions to open.

python -m tests.compatibility.make_dump NAME
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from moorage_sandbox.postgres import Postgres
from moorage_sandbox.programs import program
from tests.support.commands import GKE, eventually, moorage_up, succeed

DUMPS = Path(__file__).with_name("dumps")
MANIFESTS = """
apiVersion: moorage.dev/v1alpha1
kind: Settings
metadata: {name: default}
spec: {keepFinished: 36500d}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: lab}
---
apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {name: vision}
spec: {parent: lab, budget: 40%}
"""


def fill(folder, up):
    def run(*words):
        succeed(*words, MOORAGE_SERVER=up.grpc, LOGNAME="operator")

    (folder / "more.yaml").write_text(MANIFESTS)
    files = GKE / "topology.yaml", GKE / "queues.yaml", GKE / "nodes.csv", folder / "more.yaml", GKE / "jobs"
    run("apply", *(f"--filename={each}" for each in files))
    eventually(lambda: all(each["nodes"] or each["wait"] for each in up.get("workloads")))
    first, second, *_ = (each["uid"] for each in up.get("workloads"))
    run("cancel", first)
    run("hold", second)
    run("budget", "set", "vision", "60%")
    run("drain", next(each["name"] for each in up.get("nodes") if each["free_gpus"] == each["gpus"]))
    eventually(lambda: all(each["nodes"] or each["wait"] for each in up.get("workloads")))
    return {kind: up.get(kind) for kind in ("workloads", "queues", "history")} | {"nodes": len(up.get("nodes"))}


def main(name):
    with tempfile.TemporaryDirectory() as scratch, Postgres(Path(scratch) / "postgres") as postgres:
        with moorage_up(Path(scratch), "--database", postgres.url) as up:
            shown = fill(Path(scratch), up)
        # The holder is the name of the machine.
        for table in ("leader", "lease"):
            subprocess.run(
                [program("psql"), "-qc", f"UPDATE {table} SET holder = ''", postgres.url], capture_output=True
            )
        dump = [program("pg_dump"), "--no-owner", "--no-privileges", "--format=custom", postgres.url]
        subprocess.run([*dump, f"--file={DUMPS / name}.dump"], check=True)
    (DUMPS / f"{name}.json").write_text(json.dumps(shown, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
