"""The training report shows band statistics in their declared unit."""

import dataclasses

from satjax.data.types import Band
from satjax.report import page


def test_band_statistics_are_converted_to_their_unit():
    bands = [Band("ndsm", 17.5, 30, unit="m", scale=0.2), Band("red", 2000, 500, scale=1e-4, offset=-0.1)]
    html = page._bands(list(map(dataclasses.asdict, bands)), [])
    assert "<td>ndsm</td><td>m</td><td>3.5</td><td>6</td>" in html
    assert "<td>red</td><td></td><td>0.1</td><td>0.05</td>" in html
