"""Writes what Kueue's Configuration comes to as a Settings object, which the adapter watches."""

from moorage.manifests.configuration import native
from moorage.model.config import SETTINGS_NAME, Settings, ShareRule
from moorage_k8s.client.metadata import Json
from moorage_k8s.core import label_names

_RULES = {ShareRule.FINAL: "LessThanOrEqualToFinalShare", ShareRule.INITIAL: "LessThanInitialShare"}


def _duration(ms: int | None) -> str | None:
    return None if ms is None else f"{ms}ms" if ms % 1000 else f"{ms // 1000}s"


def settings_object(settings: Settings) -> Json:
    usage = settings.usage and {
        "halfLife": _duration(settings.usage.half_life_ms),
        "sampling": _duration(settings.usage.sampling_ms),
        "resourceWeights": settings.usage.resource_weights,
    }
    spec = {
        "fairSharing": settings.fair_sharing,
        "shareRules": [_RULES[each] for each in settings.share_rules] or None,
        "usage": usage,
        "startTimeout": _duration(settings.start_timeout_ms),
        "recoveryTimeout": _duration(settings.recovery_timeout_ms),
        "backoffBase": _duration(settings.backoff_base_ms),
        "backoffMax": _duration(settings.backoff_max_ms),
        "backoffLimit": settings.backoff_limit,
        "failuresKeepAge": settings.failures_keep_age or None,
        "deviceClasses": settings.device_classes or None,
        "keepFinished": _duration(settings.keep_finished_ms),
    }
    return {
        "apiVersion": native.VERSION,
        "kind": "Settings",
        "metadata": {"name": SETTINGS_NAME, "annotations": {label_names.TAKEN_OVER: "created"}},
        "spec": {key: value for key, value in spec.items() if value is not None},
    }
