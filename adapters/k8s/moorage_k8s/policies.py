"""The admission policies that claim queued Jobs and their pods, so that no webhook has to stay alive."""

import json

from moorage.manifests import keys
from moorage_k8s import marks
from moorage_k8s.fields import Json
from moorage_k8s.kinds.job import JOB_CONTROLLER

GROUP = "admissionregistration.k8s.io"
# The most rules that a podFailurePolicy may have.
_MAX_RULES = 20

_UPDATE = "(request.operation == 'UPDATE')"
_SUSPENDED_BEFORE = "oldObject.spec.?suspend.orValue(false)"
_FIELD_MANAGER = "(has(request.options.fieldManager) ? request.options.fieldManager : '')"
# A cluster's administrators may do all that the adapter may, so its rights alone do not tell it from them.
_FROM_ADAPTER = (
    f"{_UPDATE} && {_FIELD_MANAGER} == '{marks.FIELD_MANAGER}' && authorizer.group('').resource('pods')"
    ".subresource('binding').namespace(request.namespace).check('create').allowed()"
)
_FROM_CRON_CONTROLLER = (
    "object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'CronJob') && authorizer"
    ".group('batch').resource('cronjobs').subresource('finalizers').namespace(request.namespace)"
    ".check('update').allowed()"
)
# `kubectl apply` sends `suspend: true` again whenever the file has it, with no wish to stop the Job.
_SAME_FILE_APPLIED = (
    f"{_FIELD_MANAGER} == 'kubectl-client-side-apply' && oldObject.metadata.?annotations"
    "[?'kubectl.kubernetes.io/last-applied-configuration'].orValue('').contains('\"suspend\":true')"
)


def _has(holder: str, field: str, key: str) -> str:
    return f"{holder}.?metadata.?{field}[?'{key}'].hasValue()"


def _queued(*holders: str) -> str:
    found = (_has(holder, "labels", key) for holder in holders for key in keys.QUEUE_LABELS)
    return f"({' || '.join(found)})"


def _pointer(holder: str, *rest: str) -> str:
    escaped = (part.replace("/", "~1") for part in rest)
    return "/" + "/".join((*holder.split(".")[1:], *escaped))


def _add(path: str, value: str) -> str:
    return f"[JSONPatch{{op: 'add', path: '{path}', value: {value}}}]"


def _when(condition: str, patch: str, otherwise: str = "[]") -> str:
    return f"(({condition}) ? {patch} : {otherwise})"


def _make(holder: str, field: str) -> str:
    """Makes the maps that lead to a label or an annotation."""
    steps = (
        _when(f"!has({holder}.metadata)", _add(_pointer(holder, "metadata"), "{}")),
        _when(f"!{holder}.?metadata.?{field}.hasValue()", _add(_pointer(holder, "metadata", field), "{}")),
    )
    return " + ".join(steps)


def _set(holder: str, field: str, key: str, value: str) -> str:
    return f"({_make(holder, field)} + {_add(_pointer(holder, 'metadata', field, key), value)})"


def _remove(key: str) -> str:
    path = _pointer("object", "metadata", "annotations", key)
    return _when(_has("object", "annotations", key), f"[JSONPatch{{op: 'remove', path: '{path}'}}]")


def _keep_if(condition: str, key: str) -> str:
    """Gives an annotation the value that it had, or else removes it."""
    restore = _set("object", "annotations", key, f"oldObject.metadata.annotations['{key}']")
    return _when(f"{condition} && {_has('oldObject', 'annotations', key)}", restore, _remove(key))


def _stamp(holder: str, was_queued: str) -> str:
    """Names the submitter: whoever first queued the object."""
    before = holder.replace("object", "oldObject", 1)
    known = f"{was_queued} && {_has(before, 'annotations', keys.SUBMITTER)}"
    who = _when(known, f"{before}.metadata.annotations['{keys.SUBMITTER}']", "request.userInfo.username")
    return _set(holder, "annotations", keys.SUBMITTER, who)


def _spares_preempted(job: str) -> str:
    return f"{job}.spec.?podFailurePolicy.?rules[?0].?onPodConditions[?0].?type.orValue('') == '{marks.PREEMPTED}'"


def _job_mutations() -> list[str]:
    was_queued = f"({_UPDATE} && {_queued('oldObject', 'oldObject.spec.template')})"
    # A Job's template is fixed once it has run, and its failure policy from the start.
    template_open = (
        f"!{_UPDATE} || {_has('oldObject.spec.template', 'labels', keys.MANAGED)}"
        f" || ({_SUSPENDED_BEFORE} && !oldObject.?status.?startTime.hasValue())"
    )
    needs_rule = (
        f"has(object.spec.podFailurePolicy) && size(object.spec.podFailurePolicy.rules) < {_MAX_RULES}"
        f" && !({_spares_preempted('object')}) && (!{_UPDATE} || {_spares_preempted('oldObject')})"
    )
    condition = json.dumps({"type": marks.PREEMPTED, "status": "True"})
    rule = f"{{'action': dyn('Ignore'), 'onPodConditions': dyn([{condition}])}}"
    from_cron = f"!{_UPDATE} && {_has('object', 'annotations', keys.SUBMITTER)} && {_FROM_CRON_CONTROLLER}"
    # The owner's "resume" lifts its own pause, and the Job then waits for admission like any other.
    released = f"({_SUSPENDED_BEFORE} && !object.spec.?suspend.orValue(false))"
    return [
        _when(f"!({from_cron})", _stamp("object", was_queued)),
        _keep_if(f"{was_queued} && !{released}", marks.ATTEMPT),
        _keep_if(was_queued, marks.CANCELLED),
        _when(template_open, _set("object.spec.template", "labels", keys.MANAGED, "'true'")),
        _when(needs_rule, _add("/spec/podFailurePolicy/rules/0", rule)),
        _when(
            f"!{_UPDATE} || {_SUSPENDED_BEFORE}",
            _add("/spec/suspend", "true"),
            _when(_SAME_FILE_APPLIED, _add("/spec/suspend", "false")),
        ),
    ]


_OURS_TO_RUN = {
    "run-here": f"object.spec.?managedBy.orValue('{JOB_CONTROLLER}') == '{JOB_CONTROLLER}'",
    "not-in-a-jobset": "!object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'JobSet')",
}


def _jobs() -> Json:
    conditions = {
        "queued": _queued("object", "object.spec.template"),
        **_OURS_TO_RUN,
        "not-from-the-adapter": f"!({_FROM_ADAPTER})",
    }
    return _spec("batch", "jobs", ["CREATE", "UPDATE"], conditions, _job_mutations())


def _default_queue(local_queue_version: str) -> Json:
    """It runs only where its binding finds a LocalQueue. Policies run in no set order, so it also claims the Job."""
    conditions = {
        "not-queued": f"!{_queued('object', 'object.spec.template')}",
        "not-the-clusters-own": "request.namespace != 'kube-system'",
        **_OURS_TO_RUN,
    }
    mutations = [_set("object", "labels", keys.LOCAL_QUEUE, "params.metadata.name"), *_job_mutations()]
    return _spec("batch", "jobs", ["CREATE"], conditions, mutations) | {
        "paramKind": {"apiVersion": local_queue_version, "kind": "LocalQueue"},
        # With Fail, removing the LocalQueue definition would refuse every Job in the cluster.
        "failurePolicy": "Ignore",
    }


def _cron_jobs() -> Json:
    job = "object.spec.jobTemplate"
    holders = ("object", job, f"{job}.spec.template")
    was_queued = f"({_UPDATE} && {_queued(*(each.replace('object', 'oldObject', 1) for each in holders))})"
    handed_down = (
        f"object.metadata.?labels.orValue({{}}).filter(key, key.startsWith('{keys.MOORAGE}')"
        f" || key in {[keys.LOCAL_QUEUE, keys.PRIORITY_CLASS, keys.MAX_EXEC]})"
    )
    path = f"'{_pointer(job, 'metadata', 'labels')}/' + jsonpatch.escapeKey(key)"
    copies = f"{handed_down}.map(key, JSONPatch{{op: 'add', path: {path}, value: object.metadata.labels[key]}})"
    mutations = [_when(f"size({handed_down}) > 0", f"{_make(job, 'labels')} + {copies}"), _stamp(job, was_queued)]
    return _spec("batch", "cronjobs", ["CREATE", "UPDATE"], {"queued": _queued(*holders)}, mutations)


def _pods() -> Json:
    mutations = [_add("/spec/schedulerName", f"'{marks.SCHEDULER}'"), _remove(marks.ATTEMPT)]
    spec = _spec("", "pods", ["CREATE"], {}, mutations)
    spec["matchConstraints"]["objectSelector"] = {"matchLabels": {keys.MANAGED: "true"}}
    return spec


def _spec(group: str, plural: str, operations: list[str], conditions: Json, mutations: list[str]) -> Json:
    rule = {"apiGroups": [group], "apiVersions": ["v1"], "operations": operations, "resources": [plural]}
    return {
        "failurePolicy": "Fail",
        "reinvocationPolicy": "Never",
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [{"name": name, "expression": text} for name, text in conditions.items()],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": text}} for text in mutations],
    }


def policies(version: str, local_queue_version: str) -> list[Json]:
    """Each policy, followed by the binding that puts it in force."""
    # No dry run can show the default queue's policy in force, so it lies between two that one can.
    specs = {
        "pods.moorage.dev": _pods(),
        "default-queue.moorage.dev": _default_queue(local_queue_version),
        "jobs.moorage.dev": _jobs(),
        "cronjobs.moorage.dev": _cron_jobs(),
    }
    # With no namespace in it, the reference is looked up in that of the Job.
    default_queue = {"paramRef": {"name": "default", "parameterNotFoundAction": "Allow"}}
    return [
        {
            "apiVersion": f"{GROUP}/{version}",
            "kind": kind,
            "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "moorage"}},
            "spec": content,
        }
        for name, spec in specs.items()
        for kind, content in (
            ("MutatingAdmissionPolicy", spec),
            ("MutatingAdmissionPolicyBinding", {"policyName": name} | (default_queue if "paramKind" in spec else {})),
        )
    ]
