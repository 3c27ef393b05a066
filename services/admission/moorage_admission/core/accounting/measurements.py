"""What has been measured of the fleet's GPUs and is not stored with any workload."""

from collections import Counter

from moorage.model.ledger import Sample


class Measurements:
    def __init__(self) -> None:
        self.last_sample: Sample | None = None
        # GPU-milliseconds that no sample has yet: "lost" to evictions, "measured", and of those "busy".
        self.since_sample = Counter[str]()
        self._measured_until_ms: dict[str, int] = {}

    def add(self, *, lost: int = 0, measured: int = 0, busy: int = 0) -> None:
        self.since_sample.update(lost=lost, measured=measured, busy=busy)

    def set_sample(self, sample: Sample) -> None:
        unreported = self.since_sample["lost"] - int(sample.lost_gpu_ms)
        self.last_sample, self.since_sample = sample, Counter(lost=unreported)

    def measured_until_ms(self, uid: str) -> int:
        """Until when the utilisation of an attempt's GPUs has been reported."""
        return self._measured_until_ms.get(uid, 0)

    def set_measured(self, uid: str, until_ms: int | None) -> None:
        if until_ms:
            self._measured_until_ms[uid] = until_ms
        else:
            self._measured_until_ms.pop(uid, None)
