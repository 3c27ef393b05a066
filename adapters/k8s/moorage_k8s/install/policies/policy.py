"""An admission policy as a value, and the manifests that stand for it.

The API server converts an object once to test a policy's condition, and once more, with an encoding and a decoding,
for each mutation. So a policy has at most one of each, and what a label can decide is left to its bindings' selectors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from moorage.manifests import keys
from moorage_k8s.client.metadata import Json
from moorage_k8s.kinds import cel

GROUP = "admissionregistration.k8s.io"
MUTATING, VALIDATING = "MutatingAdmissionPolicy", "ValidatingAdmissionPolicy"
MADE_BY = "app.kubernetes.io/managed-by"
CREATE, UPDATE = "CREATE", "UPDATE"


def rule(group: str, plurals: Sequence[str], *operations: str, versions: Sequence[str] = ("*",)) -> Json:
    return {"apiGroups": [group], "apiVersions": [*versions], "resources": [*plurals], "operations": [*operations]}


def label_is(key: str, operator: str, *values: str) -> Json:
    return {"key": key, "operator": operator} | ({"values": list(values)} if values else {})


NO_QUEUE_LABEL = tuple(label_is(key, "DoesNotExist") for key in keys.QUEUE_LABELS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    name: str
    rules: Sequence[Json]
    excluded: Sequence[Json] = ()
    # It applies to objects that meet all the requirements of any one selector.
    selectors: Sequence[Sequence[Json]] = ((),)
    spares_kube_system: bool = False
    condition: str = ""
    # As a policy, it tests the condition inside its mutation. An object that a mutation changes goes through admission
    # again, and the API server would convert it once more for the condition.
    condition_in_mutation: bool = False
    # It has a mutation, or else checks: each an expression that must hold, and one for what to say if it does not.
    mutation: str = ""
    checks: Sequence[tuple[str, str]] = ()
    only_warns: bool = False
    # A write goes through unchanged if the mutation fails.
    best_effort: bool = False
    # The apiVersion of LocalQueues, if it applies only in namespaces that have one named `default`.
    default_queue: str = ""
    # With a default queue: the writes that must be refused while a webhook cannot say whether there is one.
    refused_if_unknown: str = "true"

    @property
    def full_name(self) -> str:
        return f"{self.name}.moorage.dev"

    def manifests(self, mutating_version: str) -> list[Json]:
        kind, version = (MUTATING, mutating_version) if self.mutation else (VALIDATING, "v1")
        parts = [(kind, self.full_name, self._spec())]
        for number, selector in enumerate(self.selectors, start=1):
            name = self.full_name if number == 1 else f"{self.name}-{number}.moorage.dev"
            parts.append((f"{kind}Binding", name, self._binding(selector)))
        return [
            {
                "apiVersion": f"{GROUP}/{version}",
                "kind": each,
                "metadata": {"name": name, "labels": {MADE_BY: "moorage"}},
                "spec": spec,
            }
            for each, name, spec in parts
        ]

    def _spec(self) -> Json:
        spec: Json = {
            # With Fail, removing the LocalQueue definition would refuse every Job and pod in the cluster.
            "failurePolicy": "Ignore" if self.default_queue or self.only_warns or self.best_effort else "Fail",
            "matchConstraints": {"resourceRules": list(self.rules), "excludeResourceRules": list(self.excluded)},
        }
        if self.condition and not self.condition_in_mutation:
            spec["matchConditions"] = [{"name": "applies", "expression": self.condition}]
        if self.default_queue:
            spec["paramKind"] = {"apiVersion": self.default_queue, "kind": "LocalQueue"}
        if self.mutation:
            patch = cel.when(self.condition, self.mutation) if self.condition_in_mutation else self.mutation
            mutation = {"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}
            return spec | {"reinvocationPolicy": "Never", "mutations": [mutation]}
        checks = [
            {"expression": test, "messageExpression": words, "reason": "Forbidden"} for test, words in self.checks
        ]
        return spec | {"validations": checks}

    def selection(self, selector: Sequence[Json]) -> Json:
        match: Json = {"objectSelector": {"matchExpressions": list(selector)}} if selector else {}
        if self.spares_kube_system:
            others = label_is("kubernetes.io/metadata.name", "NotIn", "kube-system")
            match["namespaceSelector"] = {"matchExpressions": [others]}
        return match

    def _binding(self, selector: Sequence[Json]) -> Json:
        # On a policy, selectors would be parsed for each write of any kind. Here they wait until its rules match.
        match = self.selection(selector)
        spec: Json = {"policyName": self.full_name} | ({"matchResources": match} if match else {})
        if self.default_queue:
            # With no namespace in it, the reference is looked up in that of the object.
            spec["paramRef"] = {"name": "default", "parameterNotFoundAction": "Allow"}
        if not self.mutation:
            spec["validationActions"] = ["Warn" if self.only_warns else "Deny"]
        return spec
