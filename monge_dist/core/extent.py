"""When a row or a condition is far outside those that a map was fitted to."""

from typing import Any

_FAR = 0.25  # of a column's range, beyond its ends


def lies_far(rows: Any, extent: Any) -> Any:
    """[..., n] and each column's two ends, [2, n] → [...]. Both are arrays, or both tensors."""
    low, high = extent
    margin = _FAR * (high - low) + 1e-6 * abs(high)
    return ((rows < low - margin) | (rows > high + margin)).any(-1)
