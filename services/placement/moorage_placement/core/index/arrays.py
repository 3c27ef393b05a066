"""The array types that the solver works on."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]


def spans(starts: Ints, lengths: Ints) -> Ints:
    """The integers of several ranges, one range after the other."""
    ends = lengths.cumsum()
    joined: Ints = (starts - ends + lengths).repeat(lengths) + np.arange(ends[-1] if len(ends) else 0)
    return joined


def running_total(values: Ints) -> Ints:
    """Entry i is the sum of the first i values."""
    totals = np.zeros(len(values) + 1, np.int64)
    values.cumsum(out=totals[1:])
    return totals
