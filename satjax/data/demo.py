"""Synthetic, labelled 5-band scenes, so that a config runs without any download."""

import itertools
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

from satjax import storage

BANDS = ("red", "green", "blue", "nir", "ndsm")
# Label code, then the typical red, green, blue and near-infrared.
_CLASSES = {
    "grass": (1, (105, 135, 80, 165)),
    "field": (2, (170, 150, 115, 125)),
    "water": (3, (50, 80, 105, 20)),
    "road": (4, (135, 135, 140, 85)),
    "tree": (5, (50, 90, 55, 195)),
    "building": (6, (185, 105, 85, 105)),
}
CLASS_TABLE = tuple((code, name, f"#{bytes(colour[:3]).hex()}") for name, (code, colour) in _CLASSES.items())
_SIDE = 256
_CHIP = 32
_SPLITS = ("train",) * 24 + ("val",) * 8
_GSDS = (0.2, 0.25, 0.3)


def write_scenes(folder: Path) -> tuple[Path, Path]:
    """Writes the scenes that are missing, in FLAIR's layout. Returns the training and validation image folders."""
    for number, split in enumerate(_SPLITS):
        image_path = folder / split / "img" / f"IMG_synthetic_{number:02}.tif"
        if not image_path.exists():
            gsd = _GSDS[number % 3]
            image, labels = _scene(np.random.default_rng(number), gsd)
            transform = _place(number, gsd)
            _write(folder / split / "msk" / f"MSK_synthetic_{number:02}.tif", labels[None], ("class",), transform)
            _write(image_path, image, BANDS, transform)
    return folder / "train" / "img", folder / "val" / "img"


def write_chips(folder: Path) -> tuple[Path, Path]:
    """The same scenes, cut into chips in class folders. Returns the training and validation folders."""
    for number, split in enumerate(_SPLITS):
        gsd = _GSDS[number % 3]
        image, labels = _scene(np.random.default_rng(number), gsd)
        for top, left in itertools.product(range(0, _SIDE, _CHIP), repeat=2):
            window = np.s_[..., top : top + _CHIP, left : left + _CHIP]
            shares = {name: np.mean(labels[window] == code) for name, (code, _) in _CLASSES.items()}
            name = max(shares, key=shares.__getitem__)
            path = folder / split / name / f"synthetic_{number:02}_{top:03}_{left:03}.tif"
            if shares[name] > 0.5 and not path.exists():
                _write(path, image[window], BANDS, _place(number, gsd) @ rasterio.Affine.translation(left, top))
    return folder / "train", folder / "val"


def _place(number: int, gsd: float) -> rasterio.Affine:
    """Side by side on the equator, out at sea, where nobody can take them for real ground."""
    return rasterio.Affine(gsd, 0, 500_000 + 100 * number, 0, -gsd, 1_000)


def _scene(rng: np.random.Generator, gsd: float) -> tuple[np.ndarray, np.ndarray]:
    y, x = np.indices((_SIDE, _SIDE)) * gsd
    extent = _SIDE * gsd

    def noise(metres: float) -> np.ndarray:
        coarse = rng.standard_normal((int(extent / metres) + 2,) * 2, np.float32)
        return np.asarray(Image.fromarray(coarse).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))

    def frame() -> tuple[np.ndarray, np.ndarray]:
        """Coordinates from a random origin, turned by a random angle."""
        dx, dy, angle = x - rng.uniform(0, extent), y - rng.uniform(0, extent), rng.uniform(0, np.pi)
        return dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)

    colour, height, labels = np.zeros((_SIDE, _SIDE, 4)), np.zeros_like(x), np.zeros(x.shape, np.uint8)

    def paint(name: str, where: np.ndarray, metres: np.ndarray | float = 0.0) -> None:
        labels[where], typical = _CLASSES[name]
        colour[where] = np.multiply(typical, rng.uniform(0.85, 1.15))
        np.copyto(height, metres, where=where)

    paint("grass", np.ones(x.shape, bool))
    paint("field", noise(30) > 0.3)
    paint("water", noise(40) > 1)
    paint("road", np.abs(frame()[0]) < 2.5)
    for _ in range(rng.integers(4, 12)):
        crown = 1 - np.hypot(*frame()) ** 2 / rng.uniform(3, 7) ** 2
        paint("tree", crown > 0, rng.uniform(8, 18) * np.sqrt(crown.clip(0)))
    for _ in range(rng.integers(1, 5)):
        along, across = np.abs(frame())
        paint("building", (along < rng.uniform(5, 10)) & (across < 5), rng.uniform(7, 12) - 0.5 * across)
    colour *= (1 + 0.04 * noise(6) + 0.03 * noise(0.8))[..., None]
    stored = np.concatenate([colour, 5 * height[..., None]], axis=-1)  # Heights in 0.2 m steps, as in FLAIR.
    return stored.clip(0, 255).astype(np.uint8).transpose(2, 0, 1), labels


def _write(path: Path, bands: np.ndarray, names: tuple[str, ...], transform: rasterio.Affine) -> None:
    profile = {"driver": "GTiff", "dtype": "uint8", **dict(zip(("count", "height", "width"), bands.shape, strict=True))}
    with rasterio.MemoryFile() as memory_file:  # GDAL would not report a failed write to a disk.
        with memory_file.open(crs="EPSG:32631", transform=transform, **profile) as dataset:
            dataset.descriptions = names
            dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION="Synthetic demo scene from satjax; not real imagery")
            dataset.write(bands)
        with storage.atomic(path) as partial:
            partial.write_bytes(memory_file.read())
