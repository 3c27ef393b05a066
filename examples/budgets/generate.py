"""Writes this folder's people, nodes and trace. The seed is fixed, so it writes the same files each time."""

import csv
import random
from pathlib import Path

HERE = Path(__file__).parent
# The number of people in each project.
PROJECTS = {
    "pretraining": 20,
    "post-training": 25,
    "evaluation": 15,
    "video": 20,
    "robotics": 20,
    "proteins": 15,
    "climate": 15,
    "students": 20,
}
# The accelerator's label, the number of nodes, and the GPUs of each.
POOLS = {"h100": ("nvidia-h100-80gb", 16, 8), "a100": ("nvidia-a100-80gb", 8, 8), "l4": ("nvidia-l4", 8, 4)}
# How many, their pods, the GPUs of each pod, and their shortest and longest time in minutes.
JOBS = {
    "debug": (150, 1, 1, 1, 14),
    "sweep": (120, 1, 1, 30, 480),
    "finetune": (50, 1, 4, 60, 720),
    "train": (40, 2, 8, 240, 1440),
    "pretrain": (4, 8, 8, 720, 2160),
}
DAYS = 2
PERSON = """apiVersion: moorage.dev/v1alpha1
kind: Queue
metadata: {{name: {}}}
spec: {{parent: {}, budget: 1}}
"""


def write_table(name: str, header: str, rows: list[list[object]]) -> None:
    with (HERE / name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(","), *rows])


def main() -> None:
    seats = (project for project, size in PROJECTS.items() for _ in range(size))
    people = {f"user-{number:03}": project for number, project in enumerate(seats, start=1)}
    queues = "---\n".join(PERSON.format(*each) for each in people.items())
    (HERE / "queues" / "people.yaml").write_text(f"# Written by generate.py.\n{queues}", encoding="utf-8")

    nodes: list[list[object]] = [
        [f"{pool}-{number}", pool, f"{pool}-s{number // 8}", gpus, accelerator]
        for pool, (accelerator, count, gpus) in POOLS.items()
        for number in range(count)
    ]
    write_table("nodes.csv", "name,block,subblock,gpus,cloud.google.com/gke-accelerator", nodes)

    chance = random.Random(0)
    jobs: list[list[object]] = []
    for kind, (count, pods, gpus, shortest, longest) in JOBS.items():
        owners = [person for person, project in people.items() if kind != "pretrain" or project == "pretraining"]
        for number in range(count):
            times = chance.randrange(DAYS * 86_400), chance.randint(shortest, longest) * 60
            jobs.append([f"{kind}-{number}", chance.choice(owners), *times, pods, gpus, 900 if kind == "debug" else ""])
    jobs.sort(key=lambda job: int(str(job[2])))
    write_table("trace.csv", "name,queue,submit_s,duration_s,pods,gpus_per_pod,min_runtime_s", jobs)


if __name__ == "__main__":
    main()
