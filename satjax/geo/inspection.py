"""How satjax reads a raster: the facts behind `satjax inspect`."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from satjax.geo.moments import FillCounter, Moments
from satjax.geo.orientation import UPRIGHT
from satjax.geo.raster import Raster
from satjax.messages import progress

_WINDOW = 512
_MOST_WINDOWS = 512  # Up to 134 megapixels are read whole.


def describe_all(rasters: list[Raster]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(4) as pool:
        return list(progress(pool.map(describe, rasters), total=len(rasters), desc="Reading", unit=" files", delay=2))


def describe(raster: Raster) -> dict[str, Any]:
    """Bands, GSD, valid share and statistics, ready for JSON. Larger rasters are sampled."""
    header, layout, naming = raster.header, raster.header.layout, raster.naming
    corners = list(itertools.product(range(0, header.height, _WINDOW), range(0, header.width, _WINDOW)))
    sampled = len(corners) > _MOST_WINDOWS
    if sampled:  # One window from each run of neighbours spreads the sample over the whole raster.
        edges = [len(corners) * run // _MOST_WINDOWS for run in range(_MOST_WINDOWS + 1)]
        draw = random.Random(0)
        corners = [corners[draw.randrange(start, end)] for start, end in itertools.pairwise(edges)]
    moments, fill, area = Moments(len(naming.indexes)), FillCounter(), 0
    for top, left in corners:
        pixels, valid = raster.read(top, left, min(_WINDOW, header.height - top), min(_WINDOW, header.width - left))
        moments.add(pixels, valid)
        area += valid.size
        if not raster.says_what_is_invalid and pixels.dtype.kind != "c":
            fill.add(pixels, valid)

    palette = "palette" in layout.colours
    suspect = fill.suspect()
    notes = {
        "Some bands have no name: give --bands.": None in naming.names and not palette,
        "The file does not give its GSD: give --gsd.": raster.gsd is None,
        "Values are palette indices, not brightness.": palette,
        "Samples are complex; the statistics are of their amplitude.": layout.dtype.startswith("complex"),
        "The alpha band is transparency, not data.": naming.alpha is not None,
        "The band tagged alpha is read as data.": any(layout.colours[band] == "alpha" for band in naming.indexes),
        "Stored south up; read north up.": layout.south_up,
        f"Read as viewers show it, by its EXIF orientation {layout.exif_orientation}.": layout.exif_orientation
        != UPRIGHT,
        f"Figures are from {_MOST_WINDOWS} windows spread over the raster.": sampled,
    }
    if suspect:
        notes[
            f"{suspect[1]:.1%} of pixels are {suspect[0]:.9g}. If that is nodata, give --nodata={suspect[0]:.9g}."
        ] = True
    return {
        "path": header.path,
        "bands": band_labels(raster),
        "dtype": layout.dtype,
        "height": header.height,
        "width": header.width,
        "gsd": list(raster.gsd) if raster.gsd else None,
        "valid_fraction": moments.count / area,
        "mean": moments.mean.tolist() if moments.count else [None] * len(naming.indexes),
        "std": moments.std.tolist() if moments.count else [None] * len(naming.indexes),
        "unit": [band.unit for band in raster.bands],
        "scale": [band.scale for band in raster.bands],
        "offset": [band.offset for band in raster.bands],
        "categorical": [band.categorical for band in raster.bands],
        "notes": [note for note, applies in notes.items() if applies],
    }


def band_labels(raster: Raster) -> list[str]:
    """The bands' names, with "band4" and the like for those that have none."""
    return [name or f"band{band + 1}" for band, name in zip(raster.naming.indexes, raster.naming.names, strict=True)]
