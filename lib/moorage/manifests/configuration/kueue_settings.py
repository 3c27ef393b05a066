"""Reads a Kueue Configuration, alone or in its ConfigMap, as the cluster's Settings."""

from moorage.manifests.configuration import kueue_shapes
from moorage.manifests.configuration.parts import Parts, Table, word
from moorage.manifests.parsing.documents import read_objects
from moorage.manifests.parsing.durations import duration_ms
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.parsing.quantities import weight
from moorage.manifests.parsing.shapes import check_shape
from moorage.model.config import SETTINGS_NAME, Settings, ShareRule, UsageSettings

VERSIONS = ("config.kueue.x-k8s.io/v1beta1", "config.kueue.x-k8s.io/v1beta2")
_CONFIG_MAP_KEY = "controller_manager_config.yaml"
_OLDER_START_TIMEOUT_MS = 300_000

_SHARE_RULE = word({"LessThanOrEqualToFinalShare": ShareRule.FINAL, "LessThanInitialShare": ShareRule.INITIAL})


def share_rules(field: Field) -> tuple[ShareRule, ...]:
    rules = tuple(_SHARE_RULE(each.required()) for each in field.items())
    if list(rules) != sorted(set(rules)):
        raise field.error("may list each rule once, with LessThanOrEqualToFinalShare first.")
    return rules


def usage_settings(half_life: Field, sampling: Field, weights: Field) -> UsageSettings:
    by_resource = {resource: weight(each) for resource, each in weights.entries().items()}
    return UsageSettings(duration_ms(half_life) or 0, duration_ms(sampling) or 0, by_resource)


def _usage(block: Field) -> UsageSettings:
    return usage_settings(block["usageHalfLifeTime"], block["usageSamplingInterval"], block["resourceWeights"])


def _seconds(field: Field) -> int:
    return field.integer() * 1000


BACKOFF: Table = {
    "backoffBaseSeconds": ("backoff_base_ms", _seconds),
    "backoffMaxSeconds": ("backoff_max_ms", _seconds),
}
_REQUEUING: Table = {
    "timestamp": ("failures_keep_age", word({"Eviction": False, "Creation": True})),
    "backoffLimitCount": ("backoff_limit", Field.integer),
    **BACKOFF,
}


def _is_on(parts: Parts, block: Field, older: bool) -> bool:
    """In v1beta1 a block needs `enable`. Since then it is enough that the block is there."""
    on = block["enable"].flag() if older or block["enable"].given else block.given
    if not on:
        idle = (field for key, field in block.entries().items() if key not in ("enable", "blockAdmission"))
        parts.warnings += (field.warning(f"is ignored: {block['enable'].path} is not true.") for field in idle)
    return on


def _take_readiness(parts: Parts, block: Field, older: bool) -> None:
    if not _is_on(parts, block, older):
        if block.given:
            parts.set("start_timeout_ms", 0, block)
        return
    # Kueue takes a timeout of 0 for one that is left out.
    timeout_ms = duration_ms(block["timeout"]) or (_OLDER_START_TIMEOUT_MS if older else None)
    parts.set("start_timeout_ms", timeout_ms, block["timeout"])
    parts.take(block, {"recoveryTimeout": ("recovery_timeout_ms", duration_ms)})
    parts.take(block["requeuingStrategy"], _REQUEUING)
    if older and not block["blockAdmission"].given:
        message = f"is true by default in v1beta1, and is ignored: {kueue_shapes.NO_BLOCKING}."
        parts.warnings.append(block["blockAdmission"].warning(message))


def _device_classes(mappings: Field) -> dict[str, str]:
    classes = ((each, name) for each in mappings.items() for name in each["deviceClassNames"].required().names())
    return {name: each["name"].required().text() for each, name in classes}


def configuration_from(root: Field) -> Reading[Settings]:
    parts = Parts(root, check_shape(root, kueue_shapes.CONFIGURATION))
    older = root["apiVersion"].required().choice(*VERSIONS) == VERSIONS[0]
    if _is_on(parts, root["fairSharing"], older):
        parts.set("fair_sharing", True, root["fairSharing"])
        parts.take(root["fairSharing"], {"preemptionStrategies": ("share_rules", share_rules)})
    parts.take(root, {"admissionFairSharing": ("usage", _usage)})
    _take_readiness(parts, root["waitForPodsReady"], older)
    parts.take(root["objectRetentionPolicies"]["workloads"], {"afterFinished": ("keep_finished_ms", duration_ms)})
    parts.take(root["resources"], {"deviceClassMappings": ("device_classes", _device_classes)})
    return parts.build(Settings, SETTINGS_NAME)


def is_kueues_config_map(root: Field) -> bool:
    return root["data"][_CONFIG_MAP_KEY].given or root["metadata"]["name"].text().endswith("kueue-manager-config")


def config_map_from(root: Field) -> Reading[Settings]:
    text = root["data"][_CONFIG_MAP_KEY]
    if not text.text():
        raise text.error("is missing or empty. The only ConfigMap that Moorage reads is Kueue's own.")
    # Lines inside it count from its own start.
    inner, *others = read_objects(text.text().encode(), f"{text.error('').subject}: {_CONFIG_MAP_KEY}")
    if others:
        raise others[0].error("is a second object. Keep only the Configuration.")
    inner["kind"].required().choice("Configuration")
    return configuration_from(inner)
