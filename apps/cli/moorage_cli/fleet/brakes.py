"""`moorage pause` and `resume`: hold back a cluster's admissions and evictions, and let them go on."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.model.config import ADMISSIONS, CAP, EVICTIONS, Brake, Config, ref_of
from moorage_cli.common import options
from moorage_cli.common.connecting import connect, login_name
from moorage_cli.common.effects import print_effects
from moorage_cli.common.terminal import plain, warn

if TYPE_CHECKING:
    from moorage.client import Client

_MOST_GPUS = 2**31 - 1


def _pauses(admissions: bool, evictions: bool, cap: bool) -> list[str]:
    named = [ADMISSIONS] * admissions + [EVICTIONS] * evictions
    return named if named or cap else [ADMISSIONS, EVICTIONS]


def _print_in_force(client: "Client") -> None:
    on = {each.name: each for each in client.fleet().brakes}
    if ADMISSIONS not in on:
        print("Admissions go on.")
    for each in on.values():
        source = f" by {each.by}" if each.by else " by the Settings" * (each.name == CAP)
        print(plain(f"{each.effect}{source}."))
    if on.keys() <= {ADMISSIONS}:
        print("Evictions go on, with no cap.")


def warn_of_brakes(client: "Client", consequence: str) -> None:
    if brakes := client.fleet().brakes:
        warn(" ".join([*(f"{each.effect}." for each in brakes), consequence]))


def pause(
    admissions: Annotated[bool, typer.Option("--admissions", help="Start nothing.")] = False,
    evictions: Annotated[bool, typer.Option("--evictions", help="Stop nothing that could run on.")] = False,
    cap: Annotated[
        int | None, typer.Option(metavar="GPUS", min=1, max=_MOST_GPUS, help="Evict at most so many GPUs a minute.")
    ] = None,
    server: options.Server = options.ADMISSION,
) -> None:
    """Pause admissions or evictions until `resume`, or cap evictions. With no flag, both are paused."""
    by = login_name()
    brakes = [Brake(name, by=by) for name in _pauses(admissions, evictions, bool(cap))]
    with connect(server) as client:
        client.apply(config=Config.of([*brakes, Brake(CAP, cap, by)] if cap else brakes))
        _print_in_force(client)


def resume(
    admissions: Annotated[bool, typer.Option("--admissions", help="Let work start.")] = False,
    evictions: Annotated[bool, typer.Option("--evictions", help="Let work be evicted.")] = False,
    cap: Annotated[bool, typer.Option("--cap", help="Remove the cap that `pause --cap` set.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Change nothing, and say what would start and stop at once.")
    ] = False,
    server: options.Server = options.ADMISSION,
) -> None:
    """Undo `pause`. With no flag, admissions and evictions both go on, and any cap stays."""
    names = _pauses(admissions, evictions, cap) + [CAP] * cap
    with connect(server) as client:
        response = client.apply(removed_config=(ref_of(Brake(name)) for name in names), dry_run=dry_run)
        if dry_run:
            print_effects(response.effects)
        else:
            _print_in_force(client)
