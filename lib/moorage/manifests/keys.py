"""The labels and annotations that mean something to Moorage."""

KUEUE = "kueue.x-k8s.io/"

LOCAL_QUEUE = f"{KUEUE}queue-name"
QUEUE = "moorage.dev/queue"
ROUTE = "moorage.dev/route"
QUEUE_LABELS = (LOCAL_QUEUE, QUEUE, ROUTE)
PRIORITY_CLASS = f"{KUEUE}priority-class"
SUBMITTER = "moorage.dev/submitter"
HOLD = "moorage.dev/hold"
GATED_BY = f"{KUEUE}admission-gated-by"

POD_SET = f"{KUEUE}podset-"
REQUIRED = f"{POD_SET}required-topology"
PREFERRED = f"{POD_SET}preferred-topology"
UNCONSTRAINED = f"{POD_SET}unconstrained-topology"
SLICE_LEVEL = f"{POD_SET}slice-required-topology"
SLICE_SIZE = f"{POD_SET}slice-size"
SLICES = f"{POD_SET}slice-required-topology-constraints"
POD_SET_GROUP = f"{POD_SET}group-name"
TOPOLOGY = (REQUIRED, PREFERRED, UNCONSTRAINED, SLICE_LEVEL, SLICE_SIZE, SLICES, POD_SET_GROUP)

GROUP_NAME = f"{KUEUE}pod-group-name"
GROUP_COUNT = f"{KUEUE}pod-group-total-count"
GROUP_INDEX = f"{KUEUE}pod-group-pod-index"
GROUP_INDEX_LABEL = f"{KUEUE}pod-group-pod-index-label"

# Kueue acts on these, and Moorage does not.
UNUSED = tuple(
    KUEUE + name
    for name in (
        "elastic-job",
        "job-completions-equal-parallelism",
        "job-min-parallelism",
        "max-exec-time-seconds",
        "pod-group-fast-admission",
        "pod-group-serving",
        "prebuilt-workload-name",
        "retriable-in-group",
    )
)

JOB_NAME = "batch.kubernetes.io/job-name"
LEGACY_JOB_NAME = "job-name"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"
JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"
REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
JOBSET_JOB_INDEX = "jobset.sigs.k8s.io/job-global-index"
EXCLUSIVE_TOPOLOGY = "alpha.jobset.sigs.k8s.io/exclusive-topology"
