import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from satjax import resize

torch = pytest.importorskip("torch")
sizes = st.integers(2, 23)


@settings(max_examples=6)
@given(sizes, sizes, sizes, sizes)
def test_resizing_equals_pytorchs(height, width, new_height, new_width):
    images = np.random.default_rng(0).standard_normal((1, height + 3, width + 2, 2), np.float32)

    def check(found, source, mode, **options):
        expected = torch.nn.functional.interpolate(
            torch.tensor(source).permute(0, 3, 1, 2), found.shape[1:3], mode=mode, **options
        )
        np.testing.assert_allclose(found, expected.permute(0, 2, 3, 1), atol=2e-5)

    check(resize.area(images, new_height, new_width), images, "area")
    for aligned in (False, True):
        check(resize.bilinear(images, new_height, new_width, aligned), images, "bilinear", align_corners=aligned)
    rows = resize.cubic_taps(np.array([2]), np.array([height]), new_height)
    columns = resize.cubic_taps(np.array([1]), np.array([width]), new_width)
    check(resize.resample(images, rows, columns), images[:, 2:-1, 1:-1], "bicubic", align_corners=True)
