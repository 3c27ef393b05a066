"""What shadow mode has found: where Kueue's decisions and Moorage's differ."""

from moorage.model.accelerators import fill_milli_gpus
from moorage.model.value import Value

MAX_IGNORED = 1_000


class ComparedPreemption(Value, frozen=True):
    at_ms: int = 0
    workload: str = ""
    evicted_gpus: int = 0
    needed_gpus: int = 0
    refusal: str = ""
    evicted_milli_gpus: int = 0
    needed_milli_gpus: int = 0

    def __post_init__(self) -> None:
        fill_milli_gpus(self, "evicted_gpus", "needed_gpus")


class MissedStart(Value, frozen=True):
    workload: str = ""
    gpus: int = 0
    since_ms: int = 0
    for_ms: int = 0
    milli_gpus: int = 0

    def __post_init__(self) -> None:
        fill_milli_gpus(self, "gpus")


class Spread(Value, frozen=True):
    level: str = ""
    spanned: int = 0
    needed: int = 0


class ComparedGang(Value, frozen=True):
    at_ms: int = 0
    workload: str = ""
    gpus: int = 0
    spreads: tuple[Spread, ...] = ()
    milli_gpus: int = 0

    def __post_init__(self) -> None:
        fill_milli_gpus(self, "gpus")


class ForeseenStop(Value, frozen=True):
    workload: str = ""
    gpus: int = 0
    why: str = ""
    milli_gpus: int = 0

    def __post_init__(self) -> None:
        fill_milli_gpus(self, "gpus")


class IgnoredSetting(Value, frozen=True):
    subject: str = ""
    message: str = ""
    objects: int = 0


class IgnoredSettings(Value, frozen=True):
    settings: tuple[IgnoredSetting, ...] = ()


class GetShadowReportResponse(Value, frozen=True):
    since_ms: int = 0
    until_ms: int = 0
    preemptions: int = 0
    evicted_gpus: int = 0
    needed_gpus: int = 0
    refused_preemptions: int = 0
    refused_gpus: int = 0
    preemption_examples: tuple[ComparedPreemption, ...] = ()
    fitted: int = 0
    fitted_gpus: int = 0
    fitted_gpu_ms: int = 0
    fitted_examples: tuple[MissedStart, ...] = ()
    gangs: int = 0
    tighter: int = 0
    wider: int = 0
    spreads: tuple[Spread, ...] = ()
    gang_examples: tuple[ComparedGang, ...] = ()
    stops: int = 0
    stopped_gpus: int = 0
    stop_examples: tuple[ForeseenStop, ...] = ()
    ignored: tuple[IgnoredSetting, ...] = ()
    evicted_milli_gpus: int = 0
    needed_milli_gpus: int = 0
    refused_milli_gpus: int = 0
    fitted_milli_gpus: int = 0
    stopped_milli_gpus: int = 0

    def __post_init__(self) -> None:
        fill_milli_gpus(self, "evicted_gpus", "needed_gpus", "refused_gpus", "fitted_gpus", "stopped_gpus")
