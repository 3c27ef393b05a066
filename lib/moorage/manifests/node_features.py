"""The features that a kubelet must declare before a pod that uses them may be bound to its node."""

from moorage.manifests.parsing.fields import Field

# A node that declares a feature is read as if it had this label, with the feature's name after it.
FEATURE_LABEL = "declared-features.moorage.dev/"
_RESTART_ALL = "RestartAllContainersOnContainerExits"
_USER_NAMESPACES = "UserNamespacesHostNetworkSupport"


def declared_features(status: Field) -> dict[str, str]:
    declared = (each.text() for each in status["declaredFeatures"].items())
    return {FEATURE_LABEL + name: "true" for name in declared if name in (_RESTART_ALL, _USER_NAMESPACES)}


def needed_features(spec: Field) -> dict[str, str]:
    containers = (*spec["initContainers"].items(), *spec["containers"].items())
    actions = {rule["action"].text() for each in containers for rule in each["restartPolicyRules"].items()}
    needed = {
        _RESTART_ALL: "RestartAllContainers" in actions,
        _USER_NAMESPACES: spec["hostUsers"].value is False and spec["hostNetwork"].flag(),
    }
    return {FEATURE_LABEL + name: "true" for name, used in needed.items() if used}
