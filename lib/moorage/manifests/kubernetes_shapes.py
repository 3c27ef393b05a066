"""The fields of Kubernetes' own kinds, as deep as they bear on scheduling."""

from moorage.manifests.parsing.shapes import Shape, names

METADATA = names(
    """annotations creationTimestamp deletionGracePeriodSeconds deletionTimestamp finalizers generateName generation
    labels managedFields name namespace ownerReferences resourceVersion selfLink uid"""
)
HEAD: dict[str, Shape] = names("apiVersion kind status") | {"metadata": METADATA}

TAINT = names("effect key timeAdded value")
TOLERATION = names("effect key operator tolerationSeconds value")
_REQUIREMENTS: Shape = [names("key operator values")]
LABEL_SELECTOR: dict[str, Shape] = {"matchExpressions": _REQUIREMENTS, "matchLabels": None}

HARD = "requiredDuringSchedulingIgnoredDuringExecution"
SOFT = "preferredDuringSchedulingIgnoredDuringExecution"
_POD_TERM = names("matchLabelKeys mismatchLabelKeys namespaces namespaceSelector topologyKey") | {
    "labelSelector": LABEL_SELECTOR
}
_NODE_TERM: Shape = {"matchExpressions": _REQUIREMENTS, "matchFields": _REQUIREMENTS}
_POD_AFFINITY: Shape = {SOFT: [{"weight": None, "podAffinityTerm": _POD_TERM}], HARD: [_POD_TERM]}
_AFFINITY: Shape = {
    "nodeAffinity": {SOFT: [{"weight": None, "preference": _NODE_TERM}], HARD: {"nodeSelectorTerms": [_NODE_TERM]}},
    "podAffinity": _POD_AFFINITY,
    "podAntiAffinity": _POD_AFFINITY,
}
_RESOURCES = names("claims limits requests")
_CONTAINER: Shape = {
    **names(
        """args command env envFrom image imagePullPolicy lifecycle livenessProbe name readinessProbe resizePolicy
        restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce terminationMessagePath
        terminationMessagePolicy tty volumeDevices volumeMounts workingDir"""
    ),
    "ports": [names("containerPort hostIP hostPort name protocol")],
    "resources": _RESOURCES,
}
_POD_SPEC: Shape = {
    **names(
        """activeDeadlineSeconds automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks
        ephemeralContainers evictionResponders hostAliases hostIPC hostname hostnameOverride hostNetwork
        hostPID hostUsers
        imagePullSecrets nodeName nodeSelector os overhead preemptionPolicy priority priorityClassName readinessGates
        resourceClaims restartPolicy runtimeClassName schedulerName schedulingGates schedulingGroup securityContext
        serviceAccount serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
        terminationGracePeriodSeconds topologySpreadConstraints volumes workloadRef"""
    ),
    "affinity": _AFFINITY,
    "containers": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "resources": _RESOURCES,
    "tolerations": [TOLERATION],
}
POD_TEMPLATE: Shape = {"metadata": METADATA, "spec": _POD_SPEC}
_JOB_SPEC: Shape = {
    **names(
        """activeDeadlineSeconds backoffLimit backoffLimitPerIndex completionMode completions managedBy
        manualSelector maxFailedIndexes parallelism podFailurePolicy podReplacementPolicy selector
        successPolicy suspend ttlSecondsAfterFinished"""
    ),
    "scheduling": {
        **names("disruptionMode resourceClaims schedulingPolicy"),
        "schedulingConstraints": {"topology": [names("key")]},
    },
    "template": POD_TEMPLATE,
}
_REPLICATED_JOB: Shape = {
    **names("dependsOn groupName name replicas"),
    "template": {"metadata": METADATA, "spec": _JOB_SPEC},
}
_JOBSET_SPEC: Shape = {
    **names(
        """coordinator failurePolicy managedBy network startupPolicy successPolicy suspend ttlSecondsAfterFinished
        volumeClaimPolicies"""
    ),
    "replicatedJobs": [_REPLICATED_JOB],
}
_CRON_JOB_SPEC: Shape = {
    **names(
        """concurrencyPolicy failedJobsHistoryLimit schedule startingDeadlineSeconds successfulJobsHistoryLimit suspend
        timeZone"""
    ),
    "jobTemplate": {"metadata": METADATA, "spec": _JOB_SPEC},
}
_REPLICAS_SPEC: dict[str, Shape] = {
    **names("minReadySeconds replicas revisionHistoryLimit selector"),
    "template": POD_TEMPLATE,
}
_OF_A_STATEFUL_SET = names(
    "ordinals persistentVolumeClaimRetentionPolicy podManagementPolicy serviceName updateStrategy volumeClaimTemplates"
)
_NODE_SPEC: Shape = {
    **names("configSource externalID podCIDR podCIDRs podPreemptionPolicy providerID unschedulable"),
    "taints": [TAINT],
}
_NODE_STATUS = names(
    """addresses allocatable capacity conditions config daemonEndpoints declaredFeatures features images nodeInfo
    phase runtimeHandlers volumesAttached volumesInUse"""
)

SHAPES: dict[str, Shape] = {
    "CronJob": {**HEAD, "spec": _CRON_JOB_SPEC},
    "Deployment": {**HEAD, "spec": _REPLICAS_SPEC | names("paused progressDeadlineSeconds strategy")},
    "StatefulSet": {**HEAD, "spec": _REPLICAS_SPEC | _OF_A_STATEFUL_SET},
    "Job": {**HEAD, "spec": _JOB_SPEC},
    "JobSet": {**HEAD, "spec": _JOBSET_SPEC},
    "LeaderWorkerSet": {
        **HEAD,
        "spec": {
            **names("networkConfig replicas rolloutStrategy startupPolicy"),
            "leaderWorkerTemplate": {
                **names("persistentVolumeClaimRetentionPolicy restartPolicy size subGroupPolicy volumeClaimTemplates"),
                **dict.fromkeys(("leaderTemplate", "workerTemplate"), POD_TEMPLATE),
            },
        },
    },
    "Namespace": {**HEAD, "spec": names("finalizers")},
    "Node": {**HEAD, "spec": _NODE_SPEC, "status": _NODE_STATUS},
    "Pod": {**HEAD, "spec": _POD_SPEC},
    "PriorityClass": HEAD | names("description globalDefault preemptionPolicy value"),
}
