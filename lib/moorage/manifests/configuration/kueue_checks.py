"""Reads AdmissionChecks, the rules that apply them to a queue, and ProvisioningRequestConfigs."""

from moorage.manifests import keys
from moorage.manifests.configuration.kueue_settings import BACKOFF
from moorage.manifests.configuration.parts import Parts, Table, plain_name
from moorage.manifests.parsing.fields import Field
from moorage.model.config import CheckRule

PROVISIONING_CONTROLLER = f"{keys.KUEUE}provisioning-request"


def take_check_rules(parts: Parts) -> None:
    spec = parts.root["spec"]
    older, newer = spec["admissionChecks"], spec["admissionChecksStrategy"]["admissionChecks"]
    rules = (
        *(CheckRule(name) for name in older.names()),
        *(CheckRule(each["name"].required().text(), each["onFlavors"].names()) for each in newer.items()),
    )
    parts.set("checks", rules, newer if newer.given else older)


def _says_active(condition: Field) -> bool:
    return (condition["type"].value, condition["status"].value) == ("Active", "True")


def take_admission_check(parts: Parts) -> None:
    spec = parts.root["spec"]
    controller, parameters = spec["controllerName"].required(), spec["parameters"]
    if controller.text() != PROVISIONING_CONTROLLER:
        parts.set("controller", controller.text(), controller)
        if controller.text().startswith(keys.KUEUE):
            parts.warnings.append(controller.warning("is not supported: the work that this check covers waits."))
        else:
            parts.set("active", any(map(_says_active, parts.root["status"]["conditions"].items())), controller)
        return
    parameters.required()["apiGroup"].choice(keys.KUEUE.removesuffix("/"))
    parameters["kind"].choice("ProvisioningRequestConfig")
    parts.set("provisioner", plain_name(parameters["name"]), parameters["name"])


def _node_labels_from(updates: Field) -> dict[str, str]:
    return {
        each["key"].required().text(): each["valueFromProvisioningClassDetail"].required().text()
        for each in updates["nodeSelector"].items()
    }


# They are the same to Moorage, whose templates have nothing but what decides where a pod fits.
_MERGE_POLICIES = ("IdenticalPodTemplates", "IdenticalWorkloadSchedulingRequirements")
_PROVISIONER: Table = {
    "parameters": ("parameters", Field.texts),
    "managedResources": ("resources", Field.names),
    "podSetUpdates": ("node_labels_from", _node_labels_from),
    "podSetMergePolicy": ("merges_pod_sets", lambda field: bool(field.choice(*_MERGE_POLICIES))),
}
_RETRIES: Table = {"backoffLimitCount": ("retry_limit", Field.integer), **BACKOFF}


def take_provisioner(parts: Parts) -> None:
    spec = parts.root["spec"]
    parts.set("class_name", spec["provisioningClassName"].required().text(), spec["provisioningClassName"])
    parts.take(spec, _PROVISIONER)
    parts.take(spec["retryStrategy"], _RETRIES)
