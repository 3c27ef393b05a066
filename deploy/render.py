"""Writes the manifests of deploy/ from the Helm chart, which is their one source. `make deploy` runs it."""

import subprocess
from pathlib import Path

from moorage_sandbox.programs import program

DEPLOY = Path(__file__).parent
CHART = DEPLOY.parent / "charts" / "moorage"
_HEADER = "# `make deploy` writes this file from charts/moorage. Edit the chart.\n"
_NAMESPACE = """apiVersion: v1
kind: Namespace
metadata:
  name: moorage-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
"""


def _documents(template, *values):
    # An overlay's `images` replaces the tag.
    settings = ["database.existingSecret=moorage-database", "image.tag=latest", *values]
    command = [program("helm"), "template", "moorage", CHART, "--namespace=moorage-system", "--kube-version=1.34"]
    command += [f"--show-only=templates/{template}.yaml", *(f"--set={each}" for each in settings)]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    documents = (each.partition("\n")[2].strip() for each in text.split("---\n"))
    return [f"{each}\n" for each in documents if each]


def rendered():
    """The text of each file, by its path in deploy/."""
    shadow_role = [each for each in _documents("rbac", "shadow=true") if "resources: [namespaces, nodes, pods]" in each]
    files = {
        "namespace.yaml": [_NAMESPACE, *_documents("network-policy")],
        "rbac.yaml": _documents("rbac"),
        "services.yaml": _documents("services"),
        "shadow/rbac.yaml": shadow_role,
        "webhook/webhook.yaml": _documents("webhook"),
    }
    return {name: _HEADER + "---\n".join(documents) for name, documents in files.items()}


if __name__ == "__main__":
    for name, text in rendered().items():
        (DEPLOY / name).write_text(text)
