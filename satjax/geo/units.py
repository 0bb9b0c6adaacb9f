"""Units of length."""

from satjax.errors import UserError

METRES = {"m": 1, "metre": 1, "meter": 1, "dm": 0.1, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "foot": 0.3048}
METRES |= {"metres": 1, "meters": 1, "feet": 0.3048, "us survey foot": 1200 / 3937, "us-ft": 1200 / 3937}
HEIGHT_STEP = 0.2  # Metres for each count of an 8-bit height, as in FLAIR.


def metres_in(unit: str, origin: str) -> float:
    if (metres := METRES.get(unit.strip().lower())) is None:
        raise UserError(f"{origin} is {unit!r}, which is no known unit of length. Use m, ft or us-ft.")
    return metres
