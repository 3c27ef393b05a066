"""The policies that keep queued Jobs and JobSets suspended until the adapter resumes them."""

from collections.abc import Callable
from dataclasses import dataclass

from moorage.manifests import keys
from moorage.model.federation import COPIED
from moorage_k8s.core import label_names
from moorage_k8s.install.policies import cel, retries
from moorage_k8s.install.policies.cel import ANNOTATIONS, LABELS
from moorage_k8s.install.policies.policy import CREATE, NO_QUEUE_LABEL, UPDATE, Policy, rule

_JOB_CONTROLLER = "kubernetes.io/job-controller"
_JOBSET_CONTROLLER = "jobset.sigs.k8s.io/jobset-controller"
_BY_PARENT = f"'{keys.BY_PARENT}'"
_SUSPENDED_BEFORE = "oldObject.spec.?suspend.orValue(false)"
_FROM_CRON = f"{cel.has('object', ANNOTATIONS, keys.SUBMITTER)} && {cel.from_controller('batch', 'CronJob')}"
# Tools that apply a file send `suspend: true` again whenever the file has it, with no wish to stop the Job. Some keep
# the file that they last applied. For the others, the file is taken to say what it said when the Job was created.
_LAST_APPLIED = cel.optional("oldObject", ANNOTATIONS, "kubectl.kubernetes.io/last-applied-configuration")
_SERVER_SIDE_APPLY = (
    f"object.metadata.?managedFields.orValue([]).exists(entry, entry.?manager.orValue('') == {cel.FIELD_MANAGER}"
    " && entry.?operation.orValue('') == 'Apply')"
)
_SAME_FILE_APPLIED = cel.either(
    [
        f"{cel.FIELD_MANAGER} in ['kubectl-client-side-apply', 'argocd-controller']"
        f" && {_LAST_APPLIED}.orValue('').contains('\"suspend\":true')",
        f"({_SERVER_SIDE_APPLY} || {cel.FIELD_MANAGER} in ['helm', 'kubectl-replace'])"
        f" && {cel.has('oldObject', ANNOTATIONS, label_names.CREATED_SUSPENDED)}",
    ]
)
_CLAIMED_BY_ADAPTER = f"{cel.FIELD_MANAGER} == '{label_names.CLAIMING_FIELD_MANAGER}' && {cel.MAY_BIND}"


@dataclass(frozen=True, slots=True)
class _Kind:
    group: str
    name: str
    ours_to_run: str
    # Of `object` or `oldObject`: whether it is queued, and the list of its label maps that may say so.
    queued: Callable[[str], str]
    label_maps: Callable[[str], str]
    # The patch for its pod templates and failure policies, in a create or an update.
    prepare: Callable[[str], str]


def _run_by(controller: str) -> str:
    return f"object.spec.?managedBy.orValue('{controller}') == '{controller}'"


def _prepare_job(operation: str) -> str:
    template = "object.spec.template"
    label = cel.joined(cel.opened(template, LABELS), cel.put(template, LABELS, keys.MANAGED, _BY_PARENT))
    edits = retries.on_create("object")
    # A Job's template is fixed once it has run.
    if operation == UPDATE:
        never_ran = f"{_SUSPENDED_BEFORE} && !oldObject.?status.?startTime.hasValue()"
        label = cel.when(f"{cel.has(cel.old(template), LABELS, keys.MANAGED)} || {never_ran}", label)
        edits = retries.on_update("object", "oldObject")
    return cel.joined(label, *(cel.when(due, cel.add(f"'/spec{path}'", value)) for due, path, value in edits))


def _replicated(jobset: str) -> str:
    return f"{jobset}.spec.?replicatedJobs.orValue([])"


def _in_each_job(condition: str, path: str, value: str) -> str:
    """Sets a value inside the spec of each replicated Job, `job`, that meets the condition."""
    index = f"string({_replicated('object')}.map(each, string(each.name)).indexOf(string(job.name)))"
    operation = cel.operation(f"'/spec/replicatedJobs/' + {index} + '/template/spec' + {path}", value)
    chosen = f"{_replicated('object')}.filter(job, job.template.?spec.?template.hasValue() && {condition})"
    return f"{chosen}.map(job, {operation})"


def _prepare_jobset(operation: str) -> str:
    template, template_open, edits = "job.template.spec.template", "true", list(retries.on_create("job.template"))
    # A second `kubectl apply` replaces the whole list, and JobSet refuses changes to most of it.
    if operation == UPDATE:
        before = f"{_replicated('oldObject')}.exists(was, was.name == job.name && "
        labelled = cel.has("was.template.?spec.?template", LABELS, keys.MANAGED)
        template_open = f"({_SUSPENDED_BEFORE} || {before}{labelled}))"
        was = f"{_replicated('oldObject')}.filter(was, was.name == job.name)[0].template"
        existed = f"{before}has(was.template.spec))"
        edits = [(f"{existed} && {due}", path, value) for due, path, value in retries.on_update("job.template", was)]
    label = cel.pointer("spec.template", "metadata", LABELS, keys.MANAGED)
    return cel.joined(
        _in_each_job(f"{template_open} && !has({template}.metadata)", "'/template/metadata'", "{}"),
        _in_each_job(
            f"{template_open} && !{template}.?metadata.?labels.hasValue()", "'/template/metadata/labels'", "{}"
        ),
        _in_each_job(template_open, label, _BY_PARENT),
        *(_in_each_job(due, f"'{path}'", value) for due, path, value in edits),
    )


def _job_labels(job: str) -> str:
    return f"[{cel.all_of(job, LABELS)}, {cel.all_of(f'{job}.spec.template', LABELS)}]"


def _jobset_labels(jobset: str) -> str:
    inner = cel.all_of("job.template.?spec.?template", LABELS)
    return f"([{cel.all_of(jobset, LABELS)}] + {_replicated(jobset)}.map(job, {inner}))"


def _jobset_queued(jobset: str) -> str:
    return f"{_jobset_labels(jobset)}.exists(labels, {list(keys.QUEUE_LABELS)}.exists(key, key in labels))"


_JOB = _Kind(
    "batch",
    "job",
    f"{_run_by(_JOB_CONTROLLER)} && !{cel.owned_by('JobSet')}",
    lambda job: cel.queued(job, f"{job}.spec.template"),
    _job_labels,
    _prepare_job,
)
_JOBSET = _Kind(
    "jobset.x-k8s.io",
    "jobset",
    f"has(object.spec) && {_run_by(_JOBSET_CONTROLLER)}",
    _jobset_queued,
    _jobset_labels,
    _prepare_jobset,
)


def _claim(kind: _Kind, *also: str) -> str:
    return cel.joined(
        *also,
        cel.opened("object", ANNOTATIONS),
        cel.when(f"!({_FROM_CRON})", cel.stamp("object")),
        cel.without_annotations(label_names.ATTEMPT, label_names.CANCELLED),
        cel.when(
            "object.spec.?suspend.orValue(false)",
            cel.put("object", ANNOTATIONS, label_names.CREATED_SUSPENDED, "'true'"),
        ),
        kind.prepare(CREATE),
        cel.add("'/spec/suspend'", "true"),
    )


def _keep_if(condition: str, key: str) -> str:
    """Gives an annotation the value that it had, or else removes it."""
    restore = cel.put("object", ANNOTATIONS, key, f"oldObject.metadata.annotations['{key}']")
    return cel.when(f"{condition} && {cel.has('oldObject', ANNOTATIONS, key)}", restore, cel.without_annotations(key))


def _keep_queue(kind: _Kind) -> str:
    """An object that would be left with no queue gets back the one that it had."""
    holding = f"{kind.label_maps('oldObject')}.filter(labels, key in labels)"
    lost = f"{list(keys.QUEUE_LABELS)}.filter(key, size({holding}) > 0)"
    restore = cel.joined(cel.opened("object", LABELS), cel.for_each_key(lost, "object", LABELS, f"{holding}[0][key]"))
    return cel.when(f"!{kind.queued('object')}", restore)


def _keep_claimed(kind: _Kind) -> str:
    was_queued = kind.queued("oldObject")
    # The owner's "resume" lifts its own pause, and the object then waits for admission like any other.
    released = f"({_SUSPENDED_BEFORE} && !object.spec.?suspend.orValue(false))"
    suspend, resume = (cel.add("'/spec/suspend'", value) for value in ("true", "false"))
    return cel.joined(
        _keep_queue(kind),
        cel.opened("object", ANNOTATIONS),
        cel.when(f"!({_CLAIMED_BY_ADAPTER})", cel.stamp("object", keep=was_queued)),
        _keep_if("true", label_names.CREATED_SUSPENDED),
        _keep_if(f"{was_queued} && !{released}", label_names.ATTEMPT),
        _keep_if(was_queued, label_names.CANCELLED),
        kind.prepare(UPDATE),
        cel.when(_SUSPENDED_BEFORE, suspend, cel.when(_SAME_FILE_APPLIED, resume)),
    )


def _policies_for(kind: _Kind, local_queue_version: str) -> list[Policy]:
    created, updated = ([rule(kind.group, [f"{kind.name}s"], operation)] for operation in (CREATE, UPDATE))
    queued = kind.queued("object")
    return [
        Policy(
            name=f"{kind.name}-updates",
            rules=updated,
            condition=f"!{cel.FROM_ADAPTER} && {kind.ours_to_run} && ({queued} || {kind.queued('oldObject')})",
            mutation=_keep_claimed(kind),
        ),
        # Policies run in no set order, so the one that gives a queue also claims.
        Policy(
            name=f"default-queue-{kind.name}s",
            rules=created,
            selectors=[NO_QUEUE_LABEL],
            spares_kube_system=True,
            default_queue=local_queue_version,
            condition=f"{kind.ours_to_run} && !{queued}",
            mutation=_claim(kind, cel.opened("object", LABELS), cel.TAKE_DEFAULT_QUEUE),
        ),
        # A condition would be tested twice for each queued object, since a change sends it through admission again.
        Policy(name=f"{kind.name}s", rules=created, mutation=cel.when(f"{kind.ours_to_run} && {queued}", _claim(kind))),
    ]


# A hub's Job is claimed where its copy runs. Only its submitter is known here alone.
_HUBS_JOBS = [
    Policy(
        name=f"hub-{name}",
        rules=[rule("batch", ["jobs"], operation)],
        condition=f"object.spec.?managedBy.orValue('') == '{COPIED}'",
        mutation=cel.joined(cel.opened("object", ANNOTATIONS), stamp),
    )
    for name, operation, stamp in (
        ("job-updates", UPDATE, cel.stamp("object", keep="true")),
        ("jobs", CREATE, cel.when(f"!({_FROM_CRON})", cel.stamp("object"))),
    )
]


def policies(local_queue_version: str) -> list[Policy]:
    return [*_HUBS_JOBS, *(policy for kind in (_JOBSET, _JOB) for policy in _policies_for(kind, local_queue_version))]
