"""From a GeoTIFF to a class map, file to file: satjax against a tuned PyTorch sliding window, timed in turns.

    python -m benchmarks.predict [--cases vit-b/16:512:1536 ...] [--json]

A case is the ViT, the window and the raster's side. Both sides have STDL's neck and UperNet, as wide as the encoder,
and windows that overlap by a third. Each has loaded its model and compiled before it is timed.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from benchmarks.pretrain_step import BASELINE_VARIANTS, add_options, summarize_values
from benchmarks.segment_step import segmenter
from benchmarks.worker import SATJAX, Worker, peak_host_bytes, timed
from satjax.config import DEFAULT_BANDS
from satjax.data.types import Band
from satjax.messages import say

_BANDS = [Band(name, 128, 74) for name in DEFAULT_BANDS.split(",")]


class SatjaxMap:
    def __init__(self, config: ConfigDict, folder: Path):
        import satjax
        from benchmarks.random_model import save_random_model

        self._model = satjax.load(save_random_model(folder / "model", config, _BANDS, range(1, 14)))

    def describe(self) -> dict[str, Any]:
        compute = self._model.programs.runner.compute
        encoder: Any = self._model.network.encoder(compute)
        sizes = {"encoder": (encoder.width, encoder.depth, encoder.heads), "patch": encoder.patch, "classes": 13}
        parameters = sum(x.size for name, x in self._model.network.weights.tensors.items() if "running_" not in name)
        return sizes | {
            "platform": compute.platform,
            "precision": np.dtype(compute.dtype).name,
            "parameters": parameters,
        }

    def time(self, image: Path) -> float:
        began = time.perf_counter()
        self._model.predict(image, image.with_name("satjax.tif"), overwrite=True)
        return time.perf_counter() - began

    def peak_bytes(self) -> int:
        return peak_host_bytes()


def write_image(path: Path, side: int) -> Path:
    """Noise in DEFLATE tiles, which is no quicker to read than a photo."""
    import rasterio

    profile = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.2, 0, 500_000, 0, -0.2, 10_000), "tiled": True}
    with rasterio.open(
        path, "w", "GTiff", side, side, len(_BANDS), dtype="uint8", compress="deflate", **profile
    ) as file:
        file.descriptions = [band.name for band in _BANDS]
        file.write(np.random.default_rng(0).integers(1, 255, (len(_BANDS), side, side), np.uint8))
    return path


def race(config: ConfigDict, side: int, peers: list[str], repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name, Worker("benchmarks.predict:SatjaxMap", config, Path(name)) as ours:
        image, heats = write_image(Path(name, "image.tif"), side), []
        setup, _ = ours.call("describe"), ours.call("time", image)
        for kind in peers:
            with Worker("benchmarks.torch_map:TorchMap", config, len(_BANDS), setup, *BASELINE_VARIANTS[kind]) as peer:
                peer.call("select_forms")
                peer.call("time", image)
                turns = []
                for _ in range(repeats):
                    turns.append([side**2 / 1e6 / worker.call("time", image) for worker in (ours, peer)])
                    say(f"satjax {turns[-1][0]:.3f}, {kind} PyTorch {turns[-1][1]:.3f} megapixels/s")
                rate, peer_rate = (statistics.median(own) for own in zip(*turns, strict=True))
                heats.append({"satjax": rate, "peer": peer_rate, "ratio": rate / peer_rate, "peer_kind": kind})
                heats[-1]["ranges"] = [summarize_values(list(rates)) for rates in zip(*turns, strict=True)]
                heats[-1]["peak_bytes"] = [worker.call("peak_bytes") for worker in (ours, peer)]
        calls = _small_calls(Path(name), config.model.input_size)
    case = (
        f"UperNet {config.model.name}, window {config.model.input_size}, {side} x {side} pixels, {setup['precision']}"
    )
    best = min(heats, key=lambda heat: heat["ratio"])
    return {"case": case, "unit": "megapixels/s", **best, "heats": heats, "one_tile_command_seconds": calls}


def _small_calls(folder: Path, side: int) -> list[float]:
    """The whole command on one window, with an empty cache and then again."""
    tile = write_image(folder / "tile.tif", side)
    command = "env", f"SATJAX_CACHE_DIR={folder}/cache", *SATJAX, "predict", folder / "model", tile, "--out"
    return [round(timed(*command, folder / f"{number}.tif")[0], 1) for number in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--cases", nargs="+", default=["vit-b/16:512:1194", "vit-s/16:224:1000"], metavar="MODEL:WINDOW:SIDE"
    )
    add_options(parser, BASELINE_VARIANTS)
    args, rows = parser.parse_args(), []
    for name, window, side in (case.split(":") for case in args.cases):
        rows.append(race(segmenter(name, int(window)), int(side), args.peers, args.repeats))
        if not args.json:
            print(
                "{case}: satjax {satjax:.3g}, {peer_kind} PyTorch {peer:.3g} {unit}; ratio {ratio:.2f}".format(
                    **rows[-1]
                )
            )
            print("The command on one tile takes {} s, and then {} s.".format(*rows[-1]["one_tile_command_seconds"]))
    if args.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
