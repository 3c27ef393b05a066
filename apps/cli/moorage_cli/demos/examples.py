"""Finds the examples that the demos run, and gives the GKE Jobs a running time for the pretend kubelets."""

from pathlib import Path
from typing import Any

import yaml

import moorage_cli

RUN_SECONDS = "sandbox.moorage.dev/run-seconds"


def example_folder(name: str) -> Path:
    """A wheel carries the folder inside this package. A checkout has it at the top."""
    package = Path(moorage_cli.__file__).parent
    packaged = package / "examples" / name
    return packaged if packaged.is_dir() else package.parents[2] / "examples" / name


def gke_examples() -> Path:
    return example_folder("gke")


def example_jobs(run_seconds: int) -> list[dict[str, Any]]:
    paths = sorted((gke_examples() / "jobs").glob("*.yaml"))
    jobs = [job for path in paths for job in yaml.safe_load_all(path.read_bytes())]
    for job in jobs:
        metadata = job["spec"]["template"].setdefault("metadata", {})
        metadata.setdefault("annotations", {})[RUN_SECONDS] = str(run_seconds)
    return jobs
