"""Notices data whose values are on another scale than a model's."""

from collections.abc import Sequence

from satjax.data.types import Band
from satjax.errors import UserError

# Snow lies 5 spreads from a mean of farmland, and open sea is 3 times darker. Another encoding is far beyond both.
_FARTHEST_SPREADS, _MOST_TIMES_SMALLER = 12, 30


def check_range(trained: Sequence[Band], measured: Sequence[Band], remedy: str) -> None:
    """Compares the bands that both have."""
    pairs = [(expected, found) for expected in trained for found in measured if expected.name == found.name]

    def reach(band: Band) -> float:
        return abs(band.mean) + band.std

    far = [
        pair for pair in pairs if max(abs(pair[1].mean - pair[0].mean), pair[1].std) > _FARTHEST_SPREADS * pair[0].std
    ]
    if far or (pairs and all(_MOST_TIMES_SMALLER * reach(found) < reach(expected) for expected, found in pairs)):
        expected, found = (far or pairs)[0]
        raise UserError(
            f"Band {found.name} has a mean of {found.mean:.4g} and a spread of {found.std:.4g}, where the model "
            f"expects {expected.mean:.4g} and {expected.std:.4g}. That is another value range. "
            f"Convert the data. {remedy}".strip()
        )
