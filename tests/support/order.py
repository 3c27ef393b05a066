"""Which test files start first, and which go to the same worker."""

from xdist.scheduler import LoadFileScheduling

# One worker runs each group in order. Where its files share a control plane, the one that spoils it comes last.
LONGEST_FIRST = (
    ("k8s/kinds/test_lives.py", "k8s/reconciler/test_sizes.py", "k8s/kinds/test_declared.py"),
    ("k8s/kueue/test_takeover.py",),
    (
        "k8s/reconciler/test_faults.py",
        "k8s/controllers/test_workload_objects.py",
        "k8s/controllers/test_queue_status.py",
        "k8s/controllers/test_utilisation.py",
        "e2e/test_restore.py",
        "access/test_kubernetes.py",
        "console/test_with_a_cluster.py",
        "k8s/test_readiness.py",
    ),
    ("k8s/test_adapter.py", "e2e/test_time_slicing.py", "k8s/controllers/test_autoscaling.py"),
    # These only compute, and use the cores while the others wait for their clusters.
    ("sharing/test_selfish.py", "faults/test_simulation.py", "placement/core/test_against_brute_force.py"),
    ("k8s/kueue/test_other_kinds.py",),
    ("k8s/install/test_install.py",),
    ("e2e/test_scheduling.py",),
    ("e2e/test_demo.py",),
    ("k8s/reconciler/test_dra.py",),
    ("k8s/reconciler/test_constraints.py",),
    ("k8s/reconciler/test_node_trouble.py",),
    ("k8s/kinds/test_kinds.py",),
)
GROUP_OF = {f"tests/{file}": group for group in LONGEST_FIRST for file in group}


def file_of(node_id):
    return node_id.partition("::")[0]


def sort(items):
    """Other files with slow tests follow the listed ones, so that short files fill the workers' last minutes."""
    listed = {file: place for place, file in enumerate(GROUP_OF)}
    slow = {each.path for each in items if each.get_closest_marker("slow")}
    items.sort(key=lambda each: (listed.get(file_of(each.nodeid), len(listed)), each.path not in slow))


class GroupScheduling(LoadFileScheduling):
    def _split_scope(self, nodeid):
        file = file_of(nodeid)
        return GROUP_OF.get(file, (file,))[0]
