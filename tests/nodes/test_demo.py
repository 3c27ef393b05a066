"""`moorage demo --real`, as someone who has only the package runs it."""

import re

import pytest

from tests.e2e.test_demo import install_wheel
from tests.support.commands import alive, background


@pytest.mark.timeout(600)
def test_the_real_demo_runs_from_a_built_wheel_resumes_where_it_was_preempted_and_leaves_nothing(tmp_path):
    command, scratch = install_wheel(tmp_path), tmp_path / "scratch"
    scratch.mkdir()
    with background(tmp_path / "demo.log", "demo", "--real", command=command, TMPDIR=scratch) as demo:
        demo.read_until("An urgent Job")
        started = demo.descendants()
        report = demo.read_until("completed in 2 attempts")
        assert demo.process.wait() == 0, demo.log.read_text()

    assert started and not alive(started)
    assert "notice to leave at" in report
    last_saved = re.findall(r"saved step (\d+) \(SIGTERM\)", report)[-1]
    assert f"starts from step {last_saved}\n" in report
    results = re.findall(r"node-\d +rank \d: finished \d+ steps, weights (\w+)", report)
    assert (len(results), len(set(results))) == (4, 1)
    assert list(scratch.iterdir()) == []
