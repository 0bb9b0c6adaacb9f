"""PyTorch's side of the map benchmark: weights cast once, BatchNorm folded, channels-last, windows in batches."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
import torch
from ml_collections import ConfigDict
from rasterio.windows import Window
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.torch_compile import CompiledFunction
from benchmarks.torch_forms import FormSelector, restrict_attention_backend
from benchmarks.torch_step import SegmenterStep
from benchmarks.worker import peak_host_bytes

_STRIP_HEIGHT = 512  # A multiple of the input's tile height, so that no tile is decoded twice.
# As satjax writes a class map.
_COG_OPTIONS = {"blocksize": 512, "compress": "deflate", "level": 1, "predictor": "no", "resampling": "nearest"}


class TorchMap:
    """Holds the whole scene on the device, and averages logits as mmsegmentation does.

    One thread reads strips ahead of the model, and another writes the finished rows. As in satjax, compression and
    overviews come last, since GDAL makes a COG only by copying a complete raster. The arguments are `TorchStep`'s.
    """

    def __init__(
        self,
        config: ConfigDict,
        bands: int,
        setup: dict[str, Any],
        compiled: bool,
        mode: str = "default",
        fallback: bool = False,
    ):
        step = SegmenterStep(config, bands, setup, compiled=False)
        self._device = step.device
        self._dtype = step.dtype
        self._compiled = compiled
        self._window_size = config.model.input_size
        self._class_count = setup["classes"]
        self._batch_size = max((2**21 if self._device == "cuda" else 2**18) // self._window_size**2, 1)
        model = step.model.eval()
        for block in (module for module in list(model.modules()) if hasattr(module, "batch_norm")):
            block.conv, block.batch_norm = fuse_conv_bn_eval(block.conv, block.batch_norm), torch.nn.Identity()  # type: ignore[type-var]
        model.requires_grad_(False).to(self._dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

        def predict_logits(pixels: Tensor) -> Tensor:
            images = ((pixels - 128.0) / 74).to(step.dtype).contiguous(memory_format=torch.channels_last)
            with restrict_attention_backend(step.attention_form):
                return model(images)[0]

        self._predict_batch = CompiledFunction(predict_logits, mode, fallback) if compiled else predict_logits
        # On a GPU, a second compilation for the last few windows takes minutes and saves milliseconds.
        self._predict_partial_batch = predict_logits if self._device == "cuda" else self._predict_batch
        images = step.create_images(self._batch_size, self._window_size, self._device).to(self._dtype)
        self.form_selector = FormSelector(step.create_form_choices(images), autocast_dtype=None)

    def select_forms(self) -> None:
        self.form_selector.run_stages(self._compiled)

    def get_forms(self) -> dict[str, dict[str, Any]]:
        return self.form_selector.records

    def time(self, image_path: Path) -> float:
        """Writes the class map of `image_path` to torch.tif in the same directory, and returns the seconds taken."""
        start_time = time.perf_counter()
        with rasterio.open(image_path, num_threads="all_cpus") as source, rasterio.MemoryFile() as memory_file:
            profile = {"width": source.width, "height": source.height, "crs": source.crs, "transform": source.transform}
            with memory_file.open(driver="GTiff", count=1, dtype="uint8", **profile) as destination:
                self._predict_raster(source, destination)
            output_path = image_path.with_name("torch.tif")
            rasterio.shutil.copy(memory_file.name, output_path, driver="COG", num_threads="all_cpus", **_COG_OPTIONS)
        return time.perf_counter() - start_time

    def peak_bytes(self) -> int:
        return peak_host_bytes()

    @torch.inference_mode()
    def _predict_raster(self, source: Any, destination: Any) -> None:
        height, width = source.shape
        size = self._window_size
        starts = ([*range(0, extent - size, round(2 * size / 3)), extent - size] for extent in (height, width))
        corners = list(itertools.product(*starts))
        pixels = torch.empty(source.count, height, width, dtype=torch.uint8, device=self._device)
        logit_sums = torch.zeros(self._class_count, height, width, device=self._device)

        def read_strip(top: int) -> Tensor:
            strip = torch.from_numpy(source.read(window=Window(0, top, width, min(_STRIP_HEIGHT, height - top))))
            return strip.pin_memory() if self._device == "cuda" else strip

        def write_rows(top: int, codes: Tensor) -> None:
            destination.write(codes.cpu().numpy(), 1, window=Window(0, top, width, len(codes)))

        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            strips = reader.map(read_strip, range(0, height, _STRIP_HEIGHT))
            writes = []
            loaded_row_count = 0
            finished_row_count = 0
            for start in range(0, len(corners), self._batch_size):
                end = start + self._batch_size
                while loaded_row_count < corners[start:end][-1][0] + size:
                    strip = next(strips).to(self._device, non_blocking=True)
                    pixels[:, loaded_row_count : loaded_row_count + strip.shape[1]] = strip
                    loaded_row_count += strip.shape[1]
                windows = [np.s_[:, top : top + size, left : left + size] for top, left in corners[start:end]]
                predict = self._predict_batch if len(windows) == self._batch_size else self._predict_partial_batch
                batch = torch.stack([pixels[window] for window in windows])
                for window, logits in zip(windows, predict(batch), strict=True):
                    logit_sums[window] += logits
                next_top = corners[end][0] if end < len(corners) else height
                if next_top > finished_row_count:  # Dividing by the window count would not change the argmax.
                    codes = (logit_sums[:, finished_row_count:next_top].max(0).indices + 1).byte()
                    writes.append(writer.submit(write_rows, finished_row_count, codes))
                    finished_row_count = next_top
            for write in writes:
                write.result()
