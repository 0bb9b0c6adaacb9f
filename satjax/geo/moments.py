"""Band statistics over valid pixels."""

import numpy as np

# Half floats round -9999 to -10000, or truncate it to -9992.
_FILL_VALUES = (-9992, -9999, -10000, -32767, -32768, -99999, -999999, -(2**31))


class Moments:
    """Running mean and spread per band. Chan's update keeps a small spread beside a large mean."""

    def __init__(self, bands: int):
        self.count = 0
        self.mean = np.zeros(bands)
        self._squares = np.zeros(bands)

    def add(self, pixels: np.ndarray, valid: np.ndarray) -> None:
        """Takes in pixels [height, width, bands]. Complex samples count as their amplitude."""
        added = int(valid.sum())
        if not added:
            return
        values = np.stack([band[valid] for band in np.moveaxis(pixels, -1, 0)])
        values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
        shift, total = values.mean(1) - self.mean, self.count + added
        self._squares += values.var(1) * added + shift**2 * self.count * added / total
        self.mean = self.mean + shift * added / total
        self.count = total

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self._squares / self.count)


class FillCounter:
    """Looks for nodata that a file does not declare. Only the user can tell it from real black or white."""

    def __init__(self) -> None:
        self._pixels = 0
        self._counts: dict[float, int] = {}

    def add(self, pixels: np.ndarray, valid: np.ndarray) -> None:
        self._pixels += int(valid.sum())
        darkest, brightest = pixels[..., 0], pixels[..., 0]
        for band in np.moveaxis(pixels, -1, 0)[1:]:
            darkest, brightest = np.minimum(darkest, band), np.maximum(brightest, band)
        found = {0.0: (darkest == 0) & (brightest == 0)}
        if pixels.dtype.kind == "u" and (pixels.shape[-1] >= 3 or pixels.itemsize > 1):
            found[float(np.iinfo(pixels.dtype).max)] = darkest == np.iinfo(pixels.dtype).max
        if pixels.dtype.kind in "if" and valid.any():
            lowest = float(darkest[valid].min())
            if lowest in _FILL_VALUES or lowest < -1e30:
                found[lowest] = darkest == lowest
        for value, where in found.items():
            self._counts[value] = self._counts.get(value, 0) + int((where & valid).sum())

    def suspect(self) -> tuple[float, float] | None:
        """The likeliest fill value and its share of the pixels, if any is common enough to matter."""
        for value, count in sorted(self._counts.items()):
            least_share = 0.0 if value < 0 else 0.01 if value == 0 else 0.05
            if count > least_share * self._pixels:
                return value, count / self._pixels
        return None
