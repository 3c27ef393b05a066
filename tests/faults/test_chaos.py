"""A few faults on real processes. `python -m tests.faults.chaos` runs any number."""

import pytest

from tests.faults import chaos

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_cluster_the_ledger_and_the_clients_agree_after_faults(tmp_path):
    faults = ["freeze admission", "kill ledger", "postgres", "kill k8s", "kube-apiserver"]
    assert chaos.run(tmp_path, faults)["SUCCEEDED"] > len(faults)
