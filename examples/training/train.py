"""Data-parallel training that survives eviction, in the standard library alone.

A step has one batch for each of RANKS shards, which the ranks that are present divide among them. Rank 0 sums their
gradients and sends the sum back, and every rank applies it. A batch depends only on its step and shard, and a
checkpoint holds all the state, so the result is the same to the last bit however the run is interrupted or resized.
"""

import hashlib
import json
import os
import random
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

RANK = int(os.environ["JOB_COMPLETION_INDEX"])
RANKS = int(os.environ["RANKS"])
# Under moorage.dev/min-pods it trains with so many ranks or more.
MIN_RANKS = int(os.environ.get("MIN_RANKS", RANKS))
LEADER = (os.environ["LEADER_HOST"], int(os.environ["LEADER_PORT"]))
STEPS = int(os.environ["STEPS"])
# A step's arithmetic takes no time. This stands for the time that a real model would spend on its GPU.
STEP_SECONDS = float(os.environ["STEP_SECONDS"])
RUN_FOLDER = Path(os.environ["RUN_FOLDER"])
NOTICE_FILE = Path(os.environ["NOTICE_FILE"])
CHECKPOINT_FILE = RUN_FOLDER / "checkpoint.json"

CHECKPOINT_EVERY_STEPS, LOG_EVERY_STEPS = 100, 25
# A dead node closes no connection, so silence is the only sign of it. Keep this below the pod's grace period.
PEER_TIMEOUT_S = 10
RETRY_S = 0.5
# How long a group that could start waits for more ranks.
GATHER_S = 2
FEATURES, BATCH_SIZE, LEARNING_RATE, MOMENTUM = 16, 8, 0.0005, 0.9
TRUE_WEIGHTS = [(index - FEATURES / 2) / FEATURES for index in range(FEATURES)]

Message = dict[str, Any]


def log(text: str) -> None:
    """Also on the volume, because an evicted pod's own log is deleted with it."""
    line = f"rank {RANK}: {text}"
    print(line, flush=True)
    with (RUN_FOLDER / f"rank-{RANK}.log").open("a") as file:
        print(line, file=file)


@dataclass
class State:
    """All that the next step depends on. Without the optimiser's velocity, a resumed run would drift."""

    step: int = 0
    weights: list[float] = field(default_factory=lambda: [0.0] * FEATURES)
    velocity: list[float] = field(default_factory=lambda: [0.0] * FEATURES)

    def apply(self, gradient: list[float]) -> None:
        self.velocity = [MOMENTUM * old + new for old, new in zip(self.velocity, gradient, strict=True)]
        self.weights = [old - LEARNING_RATE * speed for old, speed in zip(self.weights, self.velocity, strict=True)]
        self.step += 1


def load_checkpoint() -> State:
    try:
        return State(**json.loads(CHECKPOINT_FILE.read_text()))
    except FileNotFoundError:
        return State()


def save_checkpoint(state: State, why: str) -> None:
    """Renames a whole file into place, so that a kill at any moment leaves the old checkpoint or the new one."""
    partial = CHECKPOINT_FILE.with_suffix(f".{os.urandom(4).hex()}.partial")
    with partial.open("w") as file:
        json.dump(asdict(state), file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(CHECKPOINT_FILE)
    log(f"saved step {state.step} ({why})")


def compute(state: State, shard: int) -> tuple[float, list[float]]:
    """One shard's share of the mean squared error, and of its gradient."""
    time.sleep(STEP_SECONDS)
    # Only Moorage's sandbox sets this. With a real GPU, the framework raises a CUDA error here.
    for device in os.environ.get("PRETEND_GPUS", "").split():
        if error := Path(device).read_text():
            log(f"GPU error at step {state.step}: {error}")
            sys.exit(1)
    batch = random.Random(state.step * RANKS + shard)
    samples = BATCH_SIZE * RANKS
    loss, gradient = 0.0, [0.0] * FEATURES
    for _ in range(BATCH_SIZE):
        inputs = [4 * batch.random() - 2 for _ in range(FEATURES)]
        target = dot(TRUE_WEIGHTS, inputs) + (batch.random() - 0.5) / 10
        miss = dot(state.weights, inputs) - target
        loss += miss * miss / samples
        gradient = [total + 2 * miss * value / samples for total, value in zip(gradient, inputs, strict=True)]
    return loss, gradient


def dot(left: list[float], right: list[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))


class Eviction:
    """The two warnings that a pod gets: Moorage's notice, and then SIGTERM."""

    def __init__(self) -> None:
        self.terminated = False
        self._notice = ""
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, *_: object) -> None:
        self.terminated = True

    def reason_to_save(self) -> str:
        if self.terminated:
            return "SIGTERM"
        seen, self._notice = self._notice, NOTICE_FILE.read_text()
        return f"notice to leave at {self._notice}" if self._notice not in ("", seen) else ""

    def exit_if_terminated(self) -> None:
        # Exit code 0 would tell Kubernetes that this rank has finished, and it would never run again.
        if self.terminated:
            sys.exit(128 + signal.SIGTERM)


class PeerLostError(Exception):
    pass


@contextmanager
def talking_to_peer() -> Iterator[None]:
    """Only the network's errors are worth waiting out. Others, such as a full volume, should fail the pod."""
    try:
        yield
    except OSError as error:
        raise PeerLostError(error) from error


class Link:
    """Lines of JSON over TCP. JSON carries a float exactly."""

    def __init__(self, connection: socket.socket, closer: ExitStack) -> None:
        connection.settimeout(PEER_TIMEOUT_S)
        self._connection = closer.enter_context(connection)
        self._lines = closer.enter_context(connection.makefile("rb"))

    @talking_to_peer()
    def send(self, message: Message) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n")

    @talking_to_peer()
    def receive(self) -> Message:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("the connection closed")
        return json.loads(line)


class Leader:
    """Rank 0's side of the group."""

    def __init__(self, closer: ExitStack, eviction: Eviction) -> None:
        """Waits for the fewest ranks that it needs, for as long as a replacement takes, and briefly for the others."""
        links: dict[int, Link] = {}
        self._listener = closer.enter_context(socket.create_server((os.environ["POD_IP"], LEADER[1])))
        self._listener.settimeout(RETRY_S)
        joined_at = time.monotonic()
        while len(links) + 1 < (RANKS if time.monotonic() < joined_at + GATHER_S else MIN_RANKS):
            eviction.exit_if_terminated()
            try:
                link = Link(self._listener.accept()[0], closer)
                links[link.receive()["rank"]] = link
                joined_at = time.monotonic()
            except (TimeoutError, PeerLostError):
                continue
        self._links = list(links.values())

    def start(self) -> tuple[State, list[int]]:
        """The state to start from, and this rank's shards."""
        state, size = load_checkpoint(), len(self._links) + 1
        for number, link in enumerate(self._links, start=1):
            link.send({"state": asdict(state), "shards": list(range(number, RANKS, size))})
        log(f"trains on {size} of {RANKS} ranks")
        return state, list(range(0, RANKS, size))

    def all_reduce(self, own: Message) -> Message:
        messages = [own, *(link.receive() for link in self._links)]
        # Floating-point addition is not associative, so the order of the sum must not depend on who computed what.
        _, losses, gradients = zip(*sorted(part for each in messages for part in each["parts"]), strict=True)
        has_newcomer = bool(select.select([self._listener], [], [], 0)[0])
        total = {
            "loss": sum(losses),
            "gradient": [sum(column) for column in zip(*gradients, strict=True)],
            "save": next((each["save"] for each in messages if each["save"]), "a rank joins" * has_newcomer),
            "regroup": has_newcomer,
        }
        for link in self._links:
            link.send(total)
        return total


class Follower:
    """The side of any other rank. It looks rank 0 up anew each time, as a new pod has a new address."""

    @talking_to_peer()
    def __init__(self, closer: ExitStack) -> None:
        self._link = Link(socket.create_connection(LEADER, timeout=2), closer)
        self._link.send({"rank": RANK})

    def start(self) -> tuple[State, list[int]]:
        message = self._link.receive()
        return State(**message["state"]), message["shards"]

    def all_reduce(self, own: Message) -> Message:
        self._link.send(own)
        return self._link.receive()


def train(group: Leader | Follower, state: State, shards: list[int], eviction: Eviction) -> None:
    while state.step < STEPS:
        parts = [[shard, *compute(state, shard)] for shard in shards]
        # A wish to save travels with the gradient, so a warning to any one rank reaches rank 0.
        reason_to_save = eviction.reason_to_save()
        total = group.all_reduce({"parts": parts, "save": reason_to_save})
        state.apply(total["gradient"])
        if RANK == 0:
            if state.step % LOG_EVERY_STEPS == 0:
                log(f"step {state.step}, loss {total['loss']:.5f}")
            if total["save"] or state.step % CHECKPOINT_EVERY_STEPS == 0 or state.step == STEPS:
                save_checkpoint(state, total["save"] or "routine")
        if reason_to_save:
            eviction.exit_if_terminated()
        if total["regroup"]:
            return


def join_and_train(eviction: Eviction) -> None:
    """Returns when the run is done, or the group must form again. Closing the links then tells the other ranks."""
    state = None
    try:
        with ExitStack() as closer:
            group = Leader(closer, eviction) if RANK == 0 else Follower(closer)
            state, shards = group.start()
            log(f"starts from step {state.step}")
            train(group, state, shards, eviction)
    except PeerLostError as error:
        if state:
            log(f"lost a peer at step {state.step}: {error}")


def main() -> None:
    eviction = Eviction()
    RUN_FOLDER.mkdir(parents=True, exist_ok=True)
    # No rank leaves before the last step is on the volume, or the others could be left without it.
    while (state := load_checkpoint()).step < STEPS:
        join_and_train(eviction)
        eviction.exit_if_terminated()
        time.sleep(RETRY_S)
    log(f"finished {state.step} steps, weights {hashlib.sha256(json.dumps(state.weights).encode()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
