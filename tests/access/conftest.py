"""One secured `moorage up`, with a token for each role."""

import pytest

from tests.support.commands import moorage_up
from tests.support.secrets import ROLES, Secrets


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    made = Secrets(tmp_path_factory.mktemp("secrets"))
    made.tokens = {role: made.grant(f"a-{role}", role) for role in ROLES}
    return made


@pytest.fixture(scope="module")
def up(tmp_path_factory, secrets):
    folder = tmp_path_factory.mktemp("up")
    with moorage_up(folder, "--data", folder, *secrets.flags, "--peer-listen=127.0.0.1:0") as running:
        yield running
