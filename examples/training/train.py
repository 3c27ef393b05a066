"""Data-parallel training that survives eviction, in the standard library alone.

Each rank computes the gradient of a linear model on its own batch. Rank 0 sums the gradients and sends the sum back,
and every rank applies it. A batch depends only on its step and rank, and a checkpoint holds all the state, so the
result is the same to the last bit however often the run is interrupted.
"""

import hashlib
import json
import os
import random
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


def compute(state: State) -> tuple[float, list[float]]:
    """This rank's share of the mean squared error, and of its gradient."""
    time.sleep(STEP_SECONDS)
    # Only Moorage's sandbox sets this. With a real GPU, the framework raises a CUDA error here.
    for device in os.environ.get("PRETEND_GPUS", "").split():
        if error := Path(device).read_text():
            log(f"GPU error at step {state.step}: {error}")
            sys.exit(1)
    batch = random.Random(state.step * RANKS + RANK)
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
        """Waits for every other rank, for as long as a replacement takes."""
        links: dict[int, Link] = {}
        with socket.create_server((os.environ["POD_IP"], LEADER[1])) as listener:
            listener.settimeout(RETRY_S)
            while len(links) < RANKS - 1:
                eviction.exit_if_terminated()
                try:
                    link = Link(listener.accept()[0], closer)
                    links[link.receive()["rank"]] = link
                except (TimeoutError, PeerLostError):
                    continue
        # Floating-point addition is not associative, so the order of the sum must not depend on who came first.
        self._links = [links[rank] for rank in sorted(links)]

    def starting_state(self) -> State:
        state = load_checkpoint()
        for link in self._links:
            link.send(asdict(state))
        return state

    def all_reduce(self, own: Message) -> Message:
        parts = [own, *(link.receive() for link in self._links)]
        total = {
            "loss": sum(part["loss"] for part in parts),
            "gradient": [sum(column) for column in zip(*(part["gradient"] for part in parts), strict=True)],
            "save": next((part["save"] for part in parts if part["save"]), ""),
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

    def starting_state(self) -> State:
        return State(**self._link.receive())

    def all_reduce(self, own: Message) -> Message:
        self._link.send(own)
        return self._link.receive()


def train(group: Leader | Follower, state: State, eviction: Eviction) -> None:
    while state.step < STEPS:
        loss, gradient = compute(state)
        # A wish to save travels with the gradient, so a warning to any one rank reaches rank 0.
        reason_to_save = eviction.reason_to_save()
        total = group.all_reduce({"loss": loss, "gradient": gradient, "save": reason_to_save})
        state.apply(total["gradient"])
        if RANK == 0:
            if state.step % LOG_EVERY_STEPS == 0:
                log(f"step {state.step}, loss {total['loss']:.5f}")
            if total["save"] or state.step % CHECKPOINT_EVERY_STEPS == 0 or state.step == STEPS:
                save_checkpoint(state, total["save"] or "routine")
        if reason_to_save:
            eviction.exit_if_terminated()


def join_and_train(eviction: Eviction) -> None:
    """Returns when the run is done or the group is broken. Closing the links then tells the other ranks."""
    state = None
    try:
        with ExitStack() as closer:
            group = Leader(closer, eviction) if RANK == 0 else Follower(closer)
            state = group.starting_state()
            log(f"starts from step {state.step}")
            train(group, state, eviction)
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
