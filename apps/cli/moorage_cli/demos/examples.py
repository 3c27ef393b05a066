"""Finds the examples that the demos run, and gives the GKE Jobs a running time for the pretend kubelets."""

from pathlib import Path
from typing import Any

import yaml

import moorage_cli


def example_folder(name: str) -> Path:
    """A wheel carries the folder inside this package. A checkout has it at the top."""
    package = Path(moorage_cli.__file__).parent
    packaged = package / "examples" / name
    return packaged if packaged.is_dir() else package.parents[2] / "examples" / name


def with_run_seconds(job: dict[str, Any], seconds: int) -> dict[str, Any]:
    annotations = job["spec"]["template"].setdefault("metadata", {}).setdefault("annotations", {})
    annotations["sandbox.moorage.dev/run-seconds"] = str(seconds)
    return job


def example_jobs(run_seconds: int) -> list[dict[str, Any]]:
    paths = sorted(example_folder("gke").glob("jobs/*.yaml"))
    return [with_run_seconds(job, run_seconds) for path in paths for job in yaml.safe_load_all(path.read_bytes())]
