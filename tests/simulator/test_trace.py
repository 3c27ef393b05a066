"""The Trace CSV as people save it, and the Runs CSV as spreadsheets open it."""

import io

import pytest

from moorage.model.errors import MoorageError
from moorage.model.fleet import BLOCK
from moorage.model.value import replace
from moorage_simulator.runs import Run, write_runs
from moorage_simulator.trace import Job, read_trace, write_trace
from tests.support.traces import HEADER, job

CLEAN = f"""{HEADER},min_runtime_s,priority,topology
j2,vision,0,7200,2,8,,-5,block
j10,speech,0,60,1,1,900,,
late,vision,12.5,0,1,4,0,3,example.com/rack
"""
JOBS = [
    Job("j2", "vision", 0, 7_200_000, 2, 8, None, -5, BLOCK),
    Job("j10", "speech", 0, 60_000, 1, 1, 900_000),
    Job("late", "vision", 12_500, 0, 1, 4, 0, 3, "example.com/rack"),
]


@pytest.fixture
def read(tmp_path):
    def reading(text):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return [replace(each, origin="") for each in read_trace(tmp_path / "t.csv")[0]]

    return reading


def backwards(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows)])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        backwards(CLEAN),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("12.5", "12,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("12.5", "1.25E+01").replace("7200", "7.200E+03"),
        CLEAN.replace(HEADER, "Name,QUEUE,Submit S,Duration_s,Pods,GPUs per pod").replace("block", "Block"),
        "Jobs of March\n\n" + CLEAN.replace("\nj10", "\n,,,\n\nj10"),
        CLEAN.replace(",7200,2,8,,-5,", ",7200.00,2.0,8.0,,-5.0,"),
    ],
)
def test_a_trace_means_the_same_however_it_was_saved(read, text):
    assert read(text) == JOBS


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b,q,soon,1,1,1", 't.csv:3: submit_s: "soon" is not a number of seconds'),
        ("b,q,0,1:30:00,1,1", 't.csv:3: duration_s: "1:30:00" is not a number of seconds'),
        ("b,q,1.7E+09,1,1,1", 't.csv:3: submit_s: "1.7E.09" is not a whole number'),
        ("b,q,0,-1,1,1", "t.csv:3: duration_s: -1 is negative"),
        ("b,q,0,1.200,1,1", 't.csv:3: duration_s: "1.200" could be a fraction or thousands'),
        ("b,q,1700000000000,1,1,1", "t.csv:3: submit_s: 1,700,000,000,000 is above the limit"),
        ("b,q,0,1,0,1", "t.csv:3: pods: is 0"),
        ("b,q,0,1,1000001,1", "t.csv:3: pods: 1,000,001 is above the limit"),
        ("b,q,0,1,1,0.5", 't.csv:3: gpus_per_pod: "0.5" is not a whole number'),
        ("b,,0,1,1,1", "t.csv:3: queue: is missing"),
        ("b,q,0,1,1", "t.csv:3: gpus_per_pod: is missing"),
        ("a,q,0,1,1,1", 't.csv:3: name: "a" is already used at .*t.csv:2'),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(read, row, message):
    with pytest.raises(MoorageError, match=message):
        read(f"{HEADER}\na,q,0,1,1,1\n{row}\n")


def test_a_misspelt_column_is_reported(tmp_path):
    (tmp_path / "t.csv").write_text(f"{HEADER},min_runtime\na,q,0,1,1,1,60\n")
    assert read_trace(tmp_path / "t.csv")[1] == ["min_runtime"]


def test_a_written_trace_reads_back_exactly(read):
    names = ["=1+1", "'=1+1", "'quoted'", "-x", "@a", 'a,"b"', "é\nz"]
    jobs = [*JOBS, *(Job(name, name, 20_001 + n, 1_234, 1, 1) for n, name in enumerate(names))]
    write_trace(jobs, file := io.StringIO())
    assert read(file.getvalue()) == jobs
    assert "'=1+1,'=1+1,20.0010,1.2340,1,1,,," in file.getvalue().splitlines()


def test_the_runs_file_has_a_row_per_attempt_and_no_formula():
    runs = [Run(job("=cmd()"), 0, 1_500, ("-n1", "n2"), True, False), Run(job("b"), 2_000, 9_000, ("n1",), False, True)]
    write_runs(runs, file := io.StringIO())
    assert file.getvalue().splitlines() == [
        "name,start_s,end_s,nodes,funded,outcome",
        "'=cmd(),0,1.5,'-n1 n2,1,preempted",
        "b,2,9,n1,0,finished",
    ]
