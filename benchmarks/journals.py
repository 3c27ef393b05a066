"""Prints a digest of all that admission commits in each fault simulation and trace replay.

A change that is meant to decide nothing differently must leave the output as it was:

python -m benchmarks.journals --traces DIR > before.txt     # and again afterwards, to compare with diff
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from pathlib import Path
from unittest.mock import patch

from benchmarks import replays
from moorage.model.value import fingerprint
from moorage_admission.core.scheduler import Scheduler
from tests.faults.simulation import Simulation


def _digest(run: Callable[[], object]) -> str:
    digest, step = blake2b(digest_size=12), Scheduler.step

    def recording_step(scheduler, events, now_ms):
        outcome = step(scheduler, events, now_ms)
        if outcome.journal:
            digest.update(fingerprint(outcome.journal.record()))
        return outcome

    with patch.object(Scheduler, "step", recording_step):
        run()
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=300, help="how many simulations to run")
    parser.add_argument("--traces", type=Path, help="a folder with venus.csv and philly-teams.csv; adds the replays")
    given = parser.parse_args()
    if os.environ.get("PYTHONHASHSEED") != "0":
        # The order of a set of strings would otherwise differ between runs.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    for seed in range(given.seeds):
        print(f"seed {seed}", _digest(Simulation(seed).run), flush=True)
    traces = {"venus": replays.venus, "philly-teams": replays.philly_teams, "tiered": partial(replays.tiered, days=1)}
    for name, figures in traces.items() if given.traces else ():
        print(name, _digest(partial(list, figures(given.traces))), flush=True)


if __name__ == "__main__":
    main()
