"""The adapter's account, with the rights that deploy/ gives it and no others."""

from functools import cache
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"
NAMESPACE, ACCOUNT = "moorage-system", "moorage-adapter"


@cache
def adapter_kubeconfig(cluster):
    cluster.kubectl("apply", f"--namespace={NAMESPACE}", "-f", DEPLOY / "namespace.yaml", "-f", DEPLOY / "rbac.yaml")
    return cluster.account_kubeconfig(NAMESPACE, ACCOUNT)
