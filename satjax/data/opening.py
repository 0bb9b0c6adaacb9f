"""Opens what the user typed as a data path, whatever its kind."""

import gc

from satjax.data import deepsat, records
from satjax.geo.index import load_index
from satjax.geo.raster import Options, Raster, apply_options


def open_rasters(source: str, options: Options, refresh: bool = False) -> list[Raster]:
    """Sorted by path. With `refresh`, every file is checked for changes."""
    was_collecting = gc.isenabled()
    gc.disable()  # It would go over all that is made here again and again, which doubles the time.
    try:
        if records.names_records(source):
            headers, reader = records.open_records(source)
            return apply_options(headers, options, reader)
        if deepsat.names_deepsat(source):
            headers, reader = deepsat.open_chips(source)
            return apply_options(headers, options, reader)
        return apply_options(load_index(source, refresh), options)
    finally:
        if was_collecting:
            gc.enable()
