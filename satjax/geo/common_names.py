"""Matches a sensor's band names, such as b04, with common ones, such as red. It imports no raster library."""

import re
from collections.abc import Sequence

SENTINEL2_BANDS = ("b01", "b02", "b03", "b04", "b05", "b06", "b07", "b08", "b8a", "b09", "b10", "b11", "b12")
_SENTINEL2_COMMON_NAMES = {"b02": "blue", "b03": "green", "b04": "red", "b08": "nir"}


def get_common_names(names: Sequence[str]) -> tuple[str, ...]:
    """Returns `names` with Sentinel-2's b02, b03, b04 and b08 as blue, green, red and nir.

    Other sensors number their bands from b01 too, so a set with that name counts as Sentinel-2's only with b8a.
    """
    padded = [re.sub(r"^b(\d)$", r"b0\1", name) if "b8a" in names else name for name in names]
    numbered = {name for name in padded if re.fullmatch(r"b\d+a?", name)}
    if ("b01" in numbered and "b8a" not in numbered) or not numbered <= set(SENTINEL2_BANDS):
        return tuple(names)
    aliases = {name: alias for name, alias in _SENTINEL2_COMMON_NAMES.items() if alias not in names}
    return tuple(aliases.get(padded_name, name) for padded_name, name in zip(padded, names, strict=True))


def match_names(names: Sequence[str], expected_names: Sequence[str]) -> tuple[str, ...]:
    """Returns `names`, with each band that `expected_names` has under its other name renamed to that one."""
    by_common_name = dict(zip(get_common_names(expected_names), expected_names, strict=True))
    renamed = (by_common_name.get(common_name) for common_name in get_common_names(names))
    return tuple(new if new and new not in names else name for name, new in zip(names, renamed, strict=True))
