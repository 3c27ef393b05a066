"""`moorage shadow`: where Kueue's decisions and Moorage's have differed."""

from collections.abc import Iterable, Sequence

import msgspec

from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import SHORT_LEVELS
from moorage.model.quantities import counted, shown_duration
from moorage.model.shadow import GetShadowReportResponse, Spread
from moorage_cli.common import options
from moorage_cli.common.connecting import connect
from moorage_cli.common.output import Text, is_for_programs, print_data
from moorage_cli.common.terminal import print_table
from moorage_cli.common.views import clock, time_view

_SHORT = {label: short for short, label in SHORT_LEVELS.items()}


def _section(title: str, summary: str, header: str, rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}: {summary}")
    if listed := list(rows):
        print_table(header.split(), listed, indent="  ")


def _spans(spreads: Iterable[Spread]) -> str:
    return ", ".join(f"{_SHORT.get(each.level, each.level)} {each.spanned:,}/{each.needed:,}" for each in spreads)


def _evictions(report: GetShadowReportResponse) -> None:
    summary = (
        f"in {counted(report.preemptions, 'preemption')} Kueue evicted {counted(report.evicted_gpus, 'GPU')}, "
        f"and Moorage would have evicted {report.needed_gpus:,}."
    )
    if report.refused_preemptions:
        summary += (
            f" In {report.refused_preemptions:,} more it evicted {report.refused_gpus:,}, "
            "for work that Moorage would have left waiting."
        )
    rows = (
        (clock(time_view(each.at_ms)), each.workload, each.evicted_gpus, each.needed_gpus, each.refusal)
        for each in report.preemption_examples
    )
    _section("Evictions", summary, "TIME FOR KUEUE MOORAGE WHY_NOT", rows)


def _print(report: GetShadowReportResponse) -> None:
    until = f" until {clock(time_view(report.until_ms))}" if report.until_ms else ""
    print(f"In shadow mode since {clock(time_view(report.since_ms))}{until}.")
    _evictions(report)
    summary = (
        f"{counted(report.fitted, 'workload')} of {counted(report.fitted_gpus, 'GPU')} would have started with no "
        f"victims, for {report.fitted_gpu_ms / 3_600_000:,.2f} GPU-hours."
    )
    missed = (
        (each.workload, each.gpus, clock(time_view(each.since_ms)), shown_duration(each.for_ms // 1000 * 1000))
        for each in report.fitted_examples
    )
    _section("Waiting work", summary, "WORKLOAD GPUS SINCE FOR", missed)
    summary = (
        f"of {counted(report.gangs, 'gang')}, Moorage would have put {report.tighter:,} in fewer "
        f"and {report.wider:,} in more."
    )
    gangs = [(each.workload, each.gpus, _spans(each.spreads)) for each in report.gang_examples]
    _section(
        "Domains",
        summary,
        "WORKLOAD GPUS KUEUE/MOORAGE",
        [*gangs, ("all", "", _spans(report.spreads))] * bool(report.gangs),
    )
    summary = f"Moorage would stop {counted(report.stops, 'workload')} of {counted(report.stopped_gpus, 'GPU')}."
    stops = ((each.workload, each.gpus, each.why) for each in report.stop_examples)
    _section("At the end" if until else "If it took over now", summary, "WORKLOAD GPUS WHY", stops)
    ignored = (
        (each.subject + f" and {each.objects - 1:,} more" * (each.objects > 1), each.message) for each in report.ignored
    )
    _section("Not honoured", f"{counted(len(report.ignored), 'setting')}.", "OBJECT WHAT", ignored)


def _whole(value: object) -> object:
    """With the fields that are 0 or empty too."""
    if isinstance(value, msgspec.Struct):
        return {name: _whole(field) for name, field in msgspec.structs.asdict(value).items()}
    return list(map(_whole, value)) if isinstance(value, tuple) else value


def shadow(output: Text = "text", server: options.Server = options.ADMISSION) -> None:
    """Report where Kueue's decisions and Moorage's have differed in shadow mode."""
    with connect(server) as client:
        report = client.shadow_report()
    if not report.since_ms:
        message = "this server has not been in shadow mode. Start its adapter, or `moorage up`, with --shadow."
        raise MoorageError(Reason.NOT_FOUND, message)
    if is_for_programs(output):
        print_data(_whole(report), output)
    else:
        _print(report)
