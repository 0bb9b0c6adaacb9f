"""A multi-label classifier sees whole images unless the user or a resumed run says otherwise."""

import pytest

import satjax
from satjax.config import inherit_min_area
from satjax.ops.compute_config import Compute
from satjax.tasks.build import Target, build_task


@pytest.mark.parametrize(
    ("multi_label", "given", "recorded", "expected"),
    [(False, None, None, 0.5), (True, None, None, 1.0), (True, 0.7, None, 0.7), (True, None, 0.5, 0.5)],
)
def test_min_area_depends_on_the_labels(multi_label, given, recorded, expected):
    config = satjax.load_config("classify:tiny", {"data.min_area": given})
    inherit_min_area(config, {"data": {"min_area": recorded}})
    assert build_task(config, (), Compute(), Target(3, multi_label)).variation.min_area == expected
