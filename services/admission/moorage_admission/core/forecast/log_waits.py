"""Waits differ by factors and not by amounts, so forecasts average and compare their logarithms."""

from math import exp, log

# It is added before a logarithm is taken, so that a few minutes more or less count for little.
_OFFSET_MS = 300_000


def log_wait(wait_ms: float) -> float:
    return log(wait_ms + _OFFSET_MS)


def wait_ms_of(logarithm: float) -> float:
    return max(0.0, exp(logarithm) - _OFFSET_MS)
