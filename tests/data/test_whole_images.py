import jax
import numpy as np
import pytest

from satjax.data.augment import Variation, whole_view
from satjax.data.types import Band, blank_batch
from satjax.errors import UserError
from satjax.ops.compute_config import Compute
from tests.helpers import FIVE, batches, noise, open_source, write

BANDS = [Band(name, 0, 1) for name in FIVE]
KEYS = jax.random.split(jax.random.key(0), 400)


def batch_of(image, rows=1, room=24):
    batch, (height, width, _) = blank_batch(rows, room, 5, "uint8", classes=2), image.shape
    batch.pixels[:] = 255  # What lies beside an image must not show.
    batch.pixels[:, :height, :width], batch.valid[:, :height, :width] = image, True
    batch.side[:], batch.width[:] = height, width
    return batch


def varied(image, variation):
    view = jax.jit(lambda batch: whole_view(batch, BANDS, len(image), Compute(), KEYS, variation)[:2])
    return map(np.asarray, view(batch_of(image, len(KEYS))))


@pytest.mark.parametrize(
    ("shape", "size", "mode"), [((7, 11), 16, "bilinear"), ((16, 24), 8, "area"), ((9, 9), 9, "area")]
)
def test_resizing_equals_pytorchs(shape, size, mode):
    torch, image = pytest.importorskip("torch"), noise(*shape, 5)
    theirs = torch.nn.functional.interpolate(torch.tensor(image).float().permute(2, 0, 1)[None], size, mode=mode)
    ours, scale = jax.jit(lambda batch: whole_view(batch, BANDS, size, Compute())[:2])(batch_of(image))
    np.testing.assert_allclose(ours, theirs.permute(0, 2, 3, 1), atol=1e-3)
    assert scale[0] == pytest.approx(np.prod(shape) ** 0.5 / size)


@pytest.mark.parametrize(("flip", "turn"), [(True, True), (False, True), (True, False)])
def test_flips_and_turns_come_equally_often_and_only_if_asked(flip, turn):
    image = noise(6, 6, 5)
    allowed = [np.rot90(x, n) for x in [image, image[:, ::-1]][: 1 + flip] for n in range(4 if turn else 1)]
    views, _ = varied(image, Variation(flip=flip, turn=turn))
    counts = np.array([(views == each).all((1, 2, 3)).sum() for each in allowed])
    assert counts.sum() == len(views) and counts.min() > 0.6 * counts.mean()


def test_a_zoom_stays_inside_the_image_and_the_scale_follows():
    views, scales = varied(np.broadcast_to(np.arange(20, dtype=np.uint8)[:, None, None], (20, 20, 5)), Variation(0.25))
    np.testing.assert_allclose(np.ptp(views, (1, 2, 3)) + 1, 20 * scales, atol=1e-3)
    assert (scales.min(), scales.max()) == pytest.approx((0.5, 1))


def test_photometric_changes_leave_heights_alone():
    image = noise(6, 6, 5)
    views, _ = varied(image, Variation(photometric=0.3))
    assert (views[..., 4] == image[..., 4]).all()
    gains = views[..., 3].mean((1, 2)) / image[..., 3].mean()
    assert (gains.min(), gains.max()) == pytest.approx((0.7, 1.3), abs=0.02)


def test_a_large_image_is_shrunk_without_its_gaps_and_its_gsd_follows(tmp_path):
    image = np.full((64, 16, 5), 100, np.float32)
    image[:13] = np.nan
    write(tmp_path / "a/large.tif", image, FIVE)
    write(tmp_path / "b/small.tif", image[-8:, :4], FIVE)
    (batch,) = batches(open_source(tmp_path, 16, None).labelled(None, None), 2, seed=None)
    assert (batch.side.tolist(), batch.width.tolist(), batch.label.argmax(1).tolist()) == ([16, 8], [16, 4], [0, 1])
    assert batch.gsd == pytest.approx([2, 1], rel=1e-3) and batch.valid[0].sum() == 13 * 16
    np.testing.assert_allclose(batch.pixels[batch.valid], 100, rtol=1e-6)


def test_a_huge_raster_is_not_read_whole(tmp_path):
    with pytest.raises(UserError, match="Cut it into chips"):
        open_source(write(tmp_path / "strip.tif", noise(2, 9000, 5), FIVE), 16, None)
