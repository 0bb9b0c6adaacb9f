"""PyTorch's side of the input benchmark: the official read, normalise and resize, from their description."""

import random
import time

import rasterio
import torch
from rasterio.windows import Window
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset

from benchmarks.satjax_loader import BATCH, CROP
from satjax.geo.files import find_rasters


class Crops(Dataset):
    """Kinder than the official code: it reads only the crop's window, and keeps a lone raster open."""

    def __init__(self, paths: list[str], count: int):
        self._paths, self._count = paths, count
        self._open: rasterio.DatasetReader | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        dataset = self._open or rasterio.open(random.choice(self._paths))
        left, top = (random.randint(0, size - CROP) for size in (dataset.width, dataset.height))
        crop = torch.from_numpy(dataset.read(window=Window(left, top, CROP, CROP)))
        if len(self._paths) == 1:
            self._open = dataset
        else:
            dataset.close()
        crop = (crop.flip(-1) if random.random() < 0.5 else crop).float().div_(255).sub_(0.45).div_(0.225)
        side = round(CROP * random.uniform(0.2, 1) ** 0.5)
        left, top = (random.randint(0, CROP - side) for _ in range(2))
        square = crop[None, :, top : top + side, left : left + side]
        target = interpolate(square, CROP, mode="bicubic", align_corners=True)
        return interpolate(target, CROP // 2, mode="bilinear", align_corners=True)[0], target[0]


class TorchLoader:
    def __init__(self, path: str, workers: int):
        torch.set_num_threads(1)
        self._paths, self._workers = find_rasters(path), workers
        self._loader: DataLoader | None = None

    def rate(self, batches: int) -> float:
        """Crops a second, over one pass of `batches` batches."""
        if self._loader is None:
            crops = Crops(self._paths, batches * BATCH)
            self._loader = DataLoader(crops, BATCH, num_workers=self._workers, persistent_workers=self._workers > 0)
        began = time.perf_counter()
        return sum(len(images) for images, _ in self._loader) / (time.perf_counter() - began)
