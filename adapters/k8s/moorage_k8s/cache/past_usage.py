"""Reads the history that Kueue's admission fair sharing keeps in a LocalQueue's status."""

from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.quantities import exact_quantity
from moorage.manifests.parsing.times import read_time_ms
from moorage.model.admission import PastUsage
from moorage.model.errors import MoorageError
from moorage_k8s.client.metadata import Json


def past_usage(queue: str, item: Json) -> PastUsage | None:
    """None if there is none that can be read."""
    try:
        kept = Field(item)["status"]["fairSharing"]["admissionFairSharingStatus"]
        amounts = kept["consumedResources"].entries().items()
        average = {name: float(exact_quantity(each) * (1000 if name == "cpu" else 1)) for name, each in amounts}
        return PastUsage(queue, read_time_ms(kept["lastUpdate"]), average) if any(average.values()) else None
    except MoorageError:
        return None
