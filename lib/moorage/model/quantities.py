"""Writes quantities and lists of names as a person would."""

from collections.abc import Sequence

_BINARY = (("Pi", 2**50), ("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20))


def shown(amount: int, resource: str) -> str:
    if resource == "cpu":
        return f"{amount // 1000}" if amount % 1000 == 0 else f"{amount}m"
    return next((f"{amount // unit}{suffix}" for suffix, unit in _BINARY if amount and amount % unit == 0), f"{amount}")


def shown_duration(ms: int) -> str:
    units = (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000))
    return next((f"{ms // unit}{suffix}" for suffix, unit in units if ms and ms % unit == 0), f"{ms / 1000:g}s")


def shown_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
