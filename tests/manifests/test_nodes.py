"""Node objects and node tables."""

import pytest

from moorage.manifests.files import read_files
from moorage.manifests.nodes import read_node
from moorage.model.fleet import BLOCK, GPU, HOST, HOSTNAME, SUBBLOCK, Node, Taint
from moorage_sandbox.nodes import gke_nodes
from tests.manifests.inputs import GKE, read_text, refusal

TABLE = "name,block,subblock,gpus\n007,b1,s1,8\nn2,b1,s2,4\n"


def table(content):
    return read_text(content, "nodes.csv").nodes


def test_a_node_object():
    [manifest] = gke_nodes(1, 1, 1)
    room = {"cpu": 224_000, "memory": 2944 * 2**30, GPU: 8, "pods": 110}
    taints = (Taint(GPU, "present", "NoSchedule"),)
    assert read_node(manifest) == Node("b0-s0-h0-n0", manifest["metadata"]["labels"], taints, room)

    manifest["spec"]["unschedulable"] = True
    manifest["status"]["conditions"][0]["status"] = "Unknown"
    manifest["status"]["allocatable"][GPU] = "7"
    node = read_node(manifest)
    assert (node.cordoned, node.not_ready, node.allocatable[GPU]) == (True, True, 7)


def test_the_example_table_is_the_demos_fleet():
    fleet = [read_node(each) for each in gke_nodes(2, 5, 10)]
    listed = read_files([GKE / "nodes.csv"]).nodes
    assert [(each.labels, each.allocatable | {"pods": 110}) for each in listed] == [
        (each.labels, each.allocatable) for each in fleet
    ]


def test_a_row_gets_gkes_labels_its_own_host_and_ample_room():
    node = table(TABLE)[0]
    assert node.labels == {BLOCK: "b1", SUBBLOCK: "s1", HOST: "007", HOSTNAME: "007"}
    assert node.allocatable == {GPU: 8, "cpu": 10_000_000, "memory": 100 * 2**40}


def test_an_empty_cell_is_a_missing_label_and_other_columns_are_labels():
    [node] = table("name,block,subblock,gpus,Zone,rack\nn1,b1,,8,NA,\n")
    assert node.labels == {BLOCK: "b1", HOST: "n1", HOSTNAME: "n1", "Zone": "NA"}


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.replace(",", ";"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", ",,\n\n,,,\n"),
        TABLE.replace("name,block,subblock,gpus", '"Name","BLOCK","Sub-block","GPUs"'),
        TABLE.replace(",8", ",8.0"),
        TABLE.replace(",8", ",8.00E+00"),
        "\ufeff" + TABLE,
        "Fleet, as of March\n\n" + TABLE,
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace("n2", "name,block,subblock,gpus\nn2"),
        "gpus,subblock,block,name\n8,s1,b1,007\n4,s2,b1,n2",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved):
    assert table(saved) == table(TABLE)


@pytest.mark.parametrize(
    ("saved", "start"),
    [
        (TABLE.replace("gpus", "cards"), "nodes.csv:1: the header lacks gpus."),
        (TABLE + "Total,,,12\n", "nodes.csv:4: name: this row is a total"),
        (TABLE.replace(",4", ",4.5"), 'nodes.csv:3: gpus: "4.5" is not a whole number.'),
        (TABLE.replace(",4", ",1.2E+5"), 'nodes.csv:3: gpus: "1.2E+5" is not a whole number.'),
        (TABLE.replace(",4", ',"4\n5"'), 'nodes.csv:3: gpus: "4\\n5" is not a whole number.'),
        ("name,block,subblock,gpus,A.IO/POOL\nn,b,s,8,x\n", "nodes.csv:2: [A.IO/POOL]: is not a label key."),
        ("n1,b1,s1,8\n", "nodes.csv:1: there is no header."),
        (TABLE.replace("gpus", "gpus,GPUs"), 'nodes.csv:1: the column "gpus" is there twice.'),
        (TABLE.replace(",4", ",-4"), "nodes.csv:3: gpus: -4 is negative."),
        (TABLE.replace(",4", ",1.000"), 'nodes.csv:3: gpus: "1.000" is not a whole number.'),
        (TABLE.replace(",4", "," + "9" * 20), "nodes.csv:3: gpus: 99,999,999,999,999,999,999 is above the limit"),
        (TABLE.replace(",4", ""), "nodes.csv:3: gpus: is missing"),
        (TABLE.replace(",4", ",4,spare"), 'nodes.csv:3: "spare" is in column 5, which has no title.'),
        (TABLE.replace("n2", "007"), 'nodes.csv:3: "007" is already defined at nodes.csv:2.'),
        (TABLE.replace("007", '"007'), "nodes.csv:2: broken CSV"),
        (TABLE.replace("n2", "né").encode("latin-1"), "nodes.csv:3: the file is not UTF-8"),
        ("name,block,subblock,gpus,memory\nn,b,s,8,512\n", "nodes.csv:2: memory: 512 is only 512 bytes."),
        ("name,block,subblock,gpus\n", "nodes.csv:1: the table has no rows"),
    ],
)
def test_a_bad_table_is_refused_with_line_and_cause(saved, start):
    assert str(refusal(table, saved)).startswith(start)


@pytest.mark.parametrize(
    ("title", "cell", "resource", "amount"),
    [
        *((title, "96", "cpu", 96_000) for title in ("cpus", "vCPU", "CPU cores", "CPUs per node")),
        ("Host memory (GiB)", "512", "memory", 512 * 2**30),
        ("mem", "512Gi", "memory", 512 * 2**30),
        ("Memory (GiB)", "512", "memory", 512 * 2**30),
        ("RAM [GB]", "512", "memory", 512 * 10**9),
        ("amd.com/gpu", "4", "amd.com/gpu", 4),
    ],
)
def test_a_column_of_capacity_is_no_label_however_it_is_titled(title, cell, resource, amount):
    [node] = table(f"name,block,subblock,gpus,{title}\nn1,b1,s1,8,{cell}\n")
    assert (node.allocatable[resource], title in node.labels) == (amount, False)


@pytest.mark.parametrize(
    ("columns", "cells", "cause"),
    [
        ("mem", "512", "Give a unit"),
        ("Memory (pages)", "5", "unit that is not known"),
        ("cpu,cores", "1,2", "Keep one"),
    ],
)
def test_capacity_that_could_mean_two_things_is_refused(columns, cells, cause):
    assert cause in str(refusal(table, f"name,block,subblock,gpus,{columns}\nn1,b1,s1,8,{cells}\n"))


def test_an_empty_cell_under_an_accelerators_name_means_none_of_it():
    assert [each.allocatable.get("amd.com/gpu") for each in table("name,amd.com/gpu\na,8\nb,\n")] == [8, None]


def test_a_label_that_looks_like_capacity_gets_one_warning():
    read = read_text("name,gpus,nvidia.com/gpus,CPU model\na,8,8,EPYC\nb,8,8,EPYC\n", "nodes.csv")
    assert ["nvidia.com/gpus" in str(each) for each in read.warnings] == [True]
