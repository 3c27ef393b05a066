"""Lets Kueue's definitions do without their conversion webhook, and gives it back to them.

With no conversion an object keeps the field names that it was written with, in whichever version it is read. The API
server would drop those that a version's schema lacks, so each schema is opened. Moorage reads both sets of names.
"""

from moorage_k8s.client.metadata import Json

_OPEN = "x-kubernetes-preserve-unknown-fields"
_NEWER_WORDS = {"Borrow": "MayStopSearch", "Preempt": "MayStopSearch"}


def has_webhook(definition: Json) -> bool:
    return bool(definition["spec"].get("conversion", {}).get("strategy") == "Webhook")


def _schemas(definition: Json) -> dict[str, Json]:
    roots = {each["name"]: each["schema"]["openAPIV3Schema"] for each in definition["spec"]["versions"]}
    parts = ((version, *each) for version, root in roots.items() for each in root.get("properties", {}).items())
    return {f"{version}.{name}": schema for version, name, schema in parts if name in ("spec", "status")}


def as_it_was(definition: Json) -> Json:
    closed = [name for name, schema in _schemas(definition).items() if not schema.get(_OPEN)]
    return {"conversion": definition["spec"]["conversion"], "closed": closed}


def retire(definition: Json) -> None:
    if has_webhook(definition):
        definition["spec"]["conversion"] = {"strategy": "None"}
        for schema in _schemas(definition).values():
            schema[_OPEN] = True


def restore(saved: Json, definition: Json) -> None:
    definition["spec"]["conversion"] = saved["conversion"]
    for name, schema in _schemas(definition).items():
        if name in saved["closed"]:
            schema.pop(_OPEN, None)


def _rename(spec: Json, old: str, new: str) -> None:
    if old in spec:
        spec.setdefault(new, spec.pop(old))


def respell(item: Json) -> None:
    """Gives an object the names of its own version, before that version's schema drops any others."""
    spec = item.get("spec", {})
    if item["kind"] == "Cohort" and not item["apiVersion"].endswith("alpha1"):
        _rename(spec, "parent", "parentName")
    elif item["kind"] == "ClusterQueue" and item["apiVersion"].endswith("/v1beta1"):
        _rename(spec, "cohortName", "cohort")
    elif item["kind"] == "ClusterQueue":
        _rename(spec, "cohort", "cohortName")
        if checks := spec.pop("admissionChecks", None):
            spec.setdefault("admissionChecksStrategy", {"admissionChecks": [{"name": each} for each in checks]})
        if words := spec.get("flavorFungibility"):
            spec["flavorFungibility"] = {key: _NEWER_WORDS.get(word, word) for key, word in words.items()}
