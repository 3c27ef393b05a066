"""Reads AdmissionChecks, the rules that apply them to a queue, and ProvisioningRequestConfigs."""

from moorage.manifests import keys
from moorage.manifests.configuration.parts import Parts, Table, plain_name
from moorage.manifests.parsing.fields import INT32, Field
from moorage.model.config import CheckRule

PROVISIONING_CONTROLLER = f"{keys.KUEUE}provisioning-request"


def _names(field: Field) -> tuple[str, ...]:
    return tuple(each.required().text() for each in field.items())


def take_check_rules(parts: Parts) -> None:
    spec = parts.root["spec"]
    older, newer = spec["admissionChecks"], spec["admissionChecksStrategy"]["admissionChecks"]
    rules = (
        *(CheckRule(name) for name in _names(older)),
        *(CheckRule(each["name"].required().text(), _names(each["onFlavors"])) for each in newer.items()),
    )
    parts.set("checks", rules, newer if newer.given else older)


def take_admission_check(parts: Parts) -> None:
    spec = parts.root["spec"]
    controller, parameters = spec["controllerName"].required(), spec["parameters"]
    if controller.text() != PROVISIONING_CONTROLLER:
        parts.warnings.append(controller.warning("is not supported: the work that this check covers waits."))
        parts.set("controller", controller.text(), controller)
        return
    parameters.required()["apiGroup"].choice(keys.KUEUE.removesuffix("/"))
    parameters["kind"].choice("ProvisioningRequestConfig")
    parts.set("provisioner", plain_name(parameters["name"]), parameters["name"])


def _seconds_ms(field: Field) -> int:
    return field.integer(most=INT32) * 1000


def _node_labels_from(updates: Field) -> dict[str, str]:
    return {
        each["key"].required().text(): each["valueFromProvisioningClassDetail"].required().text()
        for each in updates["nodeSelector"].items()
    }


_PROVISIONER: Table = {
    "parameters": ("parameters", Field.texts),
    "managedResources": ("resources", _names),
    "podSetUpdates": ("node_labels_from", _node_labels_from),
}
_RETRIES: Table = {
    "backoffLimitCount": ("retry_limit", Field.integer),
    "backoffBaseSeconds": ("backoff_base_ms", _seconds_ms),
    "backoffMaxSeconds": ("backoff_max_ms", _seconds_ms),
}


def take_provisioner(parts: Parts) -> None:
    spec = parts.root["spec"]
    parts.set("class_name", spec["provisioningClassName"].required().text(), spec["provisioningClassName"])
    parts.take(spec, _PROVISIONER)
    parts.take(spec["retryStrategy"], _RETRIES)
