"""Runs Helm on Moorage's chart."""

import json
import os
import subprocess
import tempfile

from moorage_sandbox.programs import program
from tests.support.commands import ROOT

CHART = ROOT / "charts" / "moorage"
NAMESPACE = "moorage-system"


def helm(*args, kubeconfig=os.devnull, values=None):
    """With none of the developer's own settings."""
    with tempfile.TemporaryDirectory() as home:
        command = [program("helm"), *args, f"--namespace={NAMESPACE}", f"--kubeconfig={kubeconfig}"]
        command += [] if values is None else ["--values=-"]
        return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, env={"HOME": home})
