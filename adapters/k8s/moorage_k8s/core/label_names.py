"""The names that the adapter and its admission policies write on users' objects."""

from moorage.manifests import keys

SCHEDULER = "moorage"
FIELD_MANAGER = "moorage"

# Annotations. An owner has the attempt while it is resumed, and a bound pod has all three.
ATTEMPT = "moorage.dev/attempt"
RANK = "moorage.dev/rank"
WORKLOAD = "moorage.dev/workload"
# An annotation on a bound pod that is not of its workload's first pod set.
POD_SET = "moorage.dev/pod-set"
# The scheduling gate of a pod that kube-scheduler binds, and the annotation that names the node it is pinned to.
GATE = "moorage.dev/admission"
NODE = "moorage.dev/node"
# The annotations on a pod that only the adapter may set.
RANK_ANNOTATIONS = (ATTEMPT, RANK, WORKLOAD, POD_SET, NODE)
# An annotation, which keeps an owner that Moorage ended from being queued again once admission has forgotten it.
CANCELLED = "moorage.dev/cancelled"
# A label on the suspendable objects and waiting pods of a held workload, and on the waiting pods of one that admission
# has ended. Its prefix differs because routes match labels of the usual prefix, so one would change the workload.
HELD = "status.moorage.dev/held"
# An annotation on a pod that has notice: when it will be told to go.
LEAVE_AT = "moorage.dev/leave-at"
# An annotation on a hub's Job: the member that has its copy. One on the copy: the pods that failed in earlier copies.
CLUSTER = "moorage.dev/cluster"
FAILED_BEFORE = "moorage.dev/failed-before"
# Pod conditions, which keep a pod's end from counting against its Job: Moorage stopped it, its node rejected it, or
# the adapter failed it because its node cannot be reached.
PREEMPTED = "moorage.dev/Preempted"
NODE_FAULT = "moorage.dev/NodeFault"
UNREACHABLE = "moorage.dev/Unreachable"
# The reasons for which a kubelet rejects a pod that another node may well admit, beside "OutOf" and a resource.
NODE_REJECTIONS = ("UnexpectedAdmissionError", "NodeAffinity", "NodePorts", "TaintToleration", "NodeShutdown")
# How its message starts, which tells a pod that was rejected as "Evicted" from one that was evicted.
REJECTION_MESSAGE = "Pod was rejected"
# An annotation on an object whose manifest asked for it to be suspended from the start.
CREATED_SUSPENDED = "status.moorage.dev/created-suspended"
# Under this field manager, the policies treat the adapter's write as a user's, and so label the object's templates.
REAPPLYING_FIELD_MANAGER = "moorage-claim"
# A label on the namespace kube-system: the API server lets pods tolerate the taints of the devices that they ask for.
DEVICE_TOLERATIONS = "status.moorage.dev/extended-resource-toleration"
# A label on a namespace, with the value "true": accelerator pods there need no queue.
ALLOW_UNQUEUED = "moorage.dev/allow-unqueued"
# The Job controller counts the end of a pod only if it has this finalizer.
JOB_TRACKING = "batch.kubernetes.io/job-tracking"
# Kubernetes' own annotations, by which a scheduler picks a claim's node or its volume.
SELECTED_NODE = "volume.kubernetes.io/selected-node"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
# The autoscaler's annotation, which names the ProvisioningRequest whose nodes a pod uses.
CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"
CONSUMES_CLASS = "autoscaling.x-k8s.io/provisioning-class-name"
# Annotations that keep the cluster autoscaler and Karpenter from removing a pod's node, or a node.
KEEPS_ITS_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
NO_SCALE_DOWN = {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true", "karpenter.sh/do-not-disrupt": "true"}
# An annotation on a node to which Moorage gave some of those, with their keys.
KEPT_NODE = "status.moorage.dev/kept"
# An annotation on a pod template that Moorage edited for an order, with the keys that it added to the node selector.
EDITED_FOR_ORDER = "status.moorage.dev/edited-for-order"
# An annotation on a Job that was admitted in part: its parallelism as written and as admitted, such as "8/5".
LOWERED_SIZE = "status.moorage.dev/lowered-size"
# An annotation on a new pod whose extended resources DRA may serve, so that kube-scheduler has to bind it.
NEEDS_ALLOCATION = "status.moorage.dev/needs-allocation"
# An annotation on the namespace kube-system: the extended resources for which pods get that annotation.
DRA_RESOURCES = "status.moorage.dev/dra-resources"
# Annotations of a takeover. When a waiting object got its place in Kueue's line, in seconds since 1970. The keys that
# Kueue added to a pod's node selector. What the takeover changed on the object, for `uninstall` to undo.
QUEUED_AT = "moorage.dev/queued-at"
ADDED_SELECTORS = "moorage.dev/added-selectors"
TAKEN_OVER = "moorage.dev/taken-over"

# Kueue's labels: on a pod that it queues by itself, and on every pod and template that it has admitted.
KUEUE_MANAGED = "kueue.x-k8s.io/managed"
KUEUE_POD_SET = "kueue.x-k8s.io/podset"
# A pod cannot be given another gate or scheduler, so one that waits behind these keeps them until it is admitted.
KUEUE_GATES = ("kueue.x-k8s.io/admission", "kueue.x-k8s.io/topology", keys.ELASTIC_JOB)
# The gates that the adapter lifts when it admits a pod.
GATES = (GATE, *KUEUE_GATES)
KUEUE_WORKLOAD = "kueue.x-k8s.io/workload"
# An annotation on the templates of a kind that cannot be suspended, with one of these values: its pods are a gang.
GANG_OF_PARENT = "kueue.x-k8s.io/pod-suspending-parent"
OF_A_STATEFUL_SET, OF_A_LEADER_WORKER_SET = "statefulset", "leaderworkerset.x-k8s.io/leaderworkerset"
# An annotation on an Integration: `install` has added its policies and rights.
INSTALLED = "status.moorage.dev/installed"
# An annotation on a Workload object: its `spec.active` as Moorage last knew it, by which it sees a user's change.
KNOWN_ACTIVE = "status.moorage.dev/active"
# One on a Workload object that Moorage made: a digest of the rest of its spec.
SPEC_DIGEST = "status.moorage.dev/spec-digest"
