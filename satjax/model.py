"""A saved model, ready to predict, embed and export."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from satjax import storage
from satjax.data.sampling import ImageSampler
from satjax.data.windows import window_starts
from satjax.errors import UserError
from satjax.geo import cog
from satjax.geo.mosaic import Mosaic
from satjax.geo.raster import Options, Raster
from satjax.inference import scores, tables
from satjax.inference.inputs import Images, Input, open_input
from satjax.inference.mapping import Classes, Features, MapJob, probabilities_of
from satjax.inference.network import Network
from satjax.inference.passes import Runner, usual_batch_size
from satjax.inference.programs import VIEWS, Programs, Recipe
from satjax.inference.sliding import Sliding
from satjax.messages import counted, progress, say
from satjax.storage import PathLike
from satjax.weights import meaning
from satjax.weights.pretrained import open_pretrained, rename_bands

_LARGEST_IMAGE = 1024  # Past it, an image is embedded in tiles.
_MOST_CHIPS_ACROSS_AN_IMAGE = 4
MODEL_BANDS_OPTION = "--model-bands (in Python, model_bands)"


class RuntimeOptions(NamedTuple):
    precision: str = "auto"
    batch_size: int | None = None
    kernels: str = "auto"


def load(
    model: PathLike,
    precision: str = "auto",
    batch_size: int | None = None,
    kernels: str = "auto",
    *,
    model_bands: object = None,
) -> "Model":
    """Opens a workdir, a model directory, or a PyTorch or safetensors export. `embed` takes whatever `init` does.

    `model_bands` names the bands of the weights in their order, and "-" drops one.
    """
    network = Network.announced(open_pretrained(os.fspath(model), model_bands, MODEL_BANDS_OPTION))
    return Model.create(network, RuntimeOptions(precision, batch_size, kernels))


def resolve_model(model: "PathLike | Model", model_bands: object, **runtime_options: Any) -> "Model":
    """Loads `model` if it is a path. The other arguments of `load`, unless None, replace those of a loaded model."""
    overrides = {name: value for name, value in runtime_options.items() if value is not None}
    if not isinstance(model, Model):
        return load(model, model_bands=model_bands, **overrides)
    if model_bands is None and not overrides:
        return model
    network = Network(rename_bands(model.network.weights, model_bands, MODEL_BANDS_OPTION))
    return Model.create(network, model.options._replace(**overrides))


@dataclasses.dataclass(frozen=True)
class Model:
    """`images` is a raster, a folder, a glob or a CSV list; or an array [height, width, bands], or a stack of those.

    `bands`, `gsd`, `nodata` and `any_range` are the commands' options of those names.
    """

    network: Network
    programs: Programs
    options: RuntimeOptions

    @classmethod
    def create(cls, network: Network, options: RuntimeOptions) -> "Model":
        batch_size = 1 if options.batch_size is None else options.batch_size
        return cls(network, Programs(network, Runner.local(options.precision, batch_size, options.kernels)), options)

    def __repr__(self) -> str:
        return f"Model({self.network.weights!r})"

    @property
    def bands(self) -> tuple[str, ...]:
        return self.network.bands

    @property
    def classes(self) -> dict[int, str]:
        """Each code's name, in the order of the probabilities."""
        return {each["code"]: each["name"] for each in self.network.description.get("classes", ())}

    def predict(
        self,
        images: Images,
        out: PathLike | None = None,
        *,
        probabilities: bool = False,
        overlap: float | None = None,
        augment: str = "none",
        overwrite: bool = False,
        bands: object = None,
        gsd: float | None = None,
        nodata: object = None,
        any_range: bool = False,
    ) -> Any:
        """Writes a map (.tif), a folder of maps or a classifier's labels (.csv) to `out`, and returns its path.

        Without `out`, a segmenter returns its codes [height, width], masked where the image is invalid, and a
        classifier each image's label. With `probabilities`, they return those instead, with the classes last.
        """
        network = self.network
        network.require_head("satjax embed gives an encoder's features.")
        path = _destination(out, (".csv",) if network.task == "classify" else (), overwrite)
        data = open_input(network, images, Options.parse(bands, gsd, nodata, "--"), any_range, path)
        recipe = self.create_logits_recipe(data, augment)
        if network.task == "classify" and (not path or path.suffix.lower() == ".csv"):
            data = data._replace(source=data.source.located(network.weights.model))
            return self._labels(images, data, recipe, path, probabilities)
        if network.takes_coordinates:
            raise UserError(
                "This model takes the coordinates of whole images, and makes no map. Give --out a .csv file."
            )
        finish = Classes.of(network, probabilities)
        if path:
            return self._write_maps(data, recipe, finish, overlap, path, overwrite)
        codes, *shares = self._map_arrays(images, data, recipe, finish._replace(in_percent=False), overlap)
        return shares[0] if shares else np.ma.masked_equal(codes[..., 0], finish.storage[1])

    def embed(
        self,
        images: Images,
        out: PathLike | None = None,
        *,
        per_patch: bool = False,
        picture: PathLike | None = None,
        overlap: float | None = None,
        overwrite: bool = False,
        bands: object = None,
        gsd: float | None = None,
        nodata: object = None,
        any_range: bool = False,
        data_statistics: bool = False,
    ) -> Any:
        """Writes features to `out`, for each image (.parquet) or each patch (.tif, or a folder), and returns its path.

        Without `out` it returns [images, width], or with `per_patch` [rows, columns, width]. NaN marks no data.
        `data_statistics` normalizes by the statistics of `images`, in place of the model's.
        """
        path = _destination(out, () if per_patch else (".parquet",), overwrite)
        if picture and not (path and path.suffix and Path(picture).suffix.lower() in (".png", ".jpg", ".svg", ".pdf")):
            raise UserError("--picture must be a .png, .jpg, .svg or .pdf file, and --out one file.")
        drawing = storage.output_file(picture, overwrite, "--picture") if picture else None
        data = open_input(
            self.network, images, Options.parse(bands, gsd, nodata, "--"), any_range, path, data_statistics
        )
        if path is None or drawing is None:
            return self._embed_input(images, data, path, per_patch, overlap, overwrite)
        from satjax.report.features import draw_features

        cog.refuse_inputs([path, drawing], data.source.rasters)
        # The features are staged, so that they are published only once the picture is.
        with storage.publish_outputs(cog.list_raster_files(path), overwrite) as staging_directory:
            self._embed_input(images, data, staging_directory / path.name, per_patch, overlap, overwrite)
            draw_features(staging_directory / path.name, drawing)
        return path

    def export(self, out: PathLike, format: str, overwrite: bool = False, **options: Any) -> dict[str, Any]:
        """`format` is safetensors, torch (with `keys`), onnx (with `deepness`) or stablehlo. Returns the check."""
        from satjax.export.formats import export

        return export(self.network, out, format, overwrite, **options)

    def _embed_input(
        self, images: Images, data: Input, path: Path | None, per_patch: bool, overlap: float | None, overwrite: bool
    ) -> Any:
        encoder = self.network.encoder(self.programs.runner.compute)
        width = encoder.feature_width
        if per_patch or (path and path.suffix.lower() != ".parquet"):
            if self.network.input_size % encoder.patch:
                raise UserError(
                    "This model leaves out the edges of its input, so its patches make no map. Embed whole images."
                )
            recipe = Recipe("patches", data.bands, self.network.input_size)
            if not path:
                return self._map_arrays(images, data, recipe, Features(width), overlap)[0]
            return self._write_maps(data, recipe, Features(width), overlap, path, overwrite)
        rows = (
            row
            for size, tiles in self._tiles(data, encoder.strides[-1]).items()
            for row in self._rows(data, tiles, Recipe("pooled", data.bands, size), 2 * size)
        )
        if not path:
            return _by_image(data.source.rasters, rows, width)
        tables.write_features(path, (row for row in rows if np.isfinite(row[1][0])), width)
        return path

    def create_logits_recipe(self, data: Input, augment: str) -> Recipe:
        if augment not in VIEWS:
            raise UserError(f"--augment is {augment!r}. Use one of {', '.join(VIEWS)}.")
        return Recipe("logits", data.bands, self.network.input_size, augment)

    def classify_images(self, data: Input, recipe: Recipe) -> Iterator[tuple[Raster, np.ndarray]]:
        """Yields each whole image with its logits, which are NaN if it has no valid pixel."""
        self.network.note_other_ground(self._compute_image_scales(data))
        return self._rows(data, data.source.rasters, recipe, self.network.description["crop_size"])

    def _compute_image_scales(self, data: Input) -> np.ndarray:
        """Returns the position scale g of each whole image at the model's input size."""
        sampler = ImageSampler(data.source.rasters, self.network.description["crop_size"])
        return dataclasses.replace(data.source, sampler=sampler).scales(data.ground, self.network.input_size)[1]

    def _labels(self, images: Images, data: Input, recipe: Recipe, path: Path | None, probabilities: bool) -> Any:
        network, source, multi_label = self.network, data.source, self.network.description["multi_label"]
        scales = self._compute_image_scales(data)
        if scales.max() > _MOST_CHIPS_ACROSS_AN_IMAGE * network.own_scale:
            raise UserError(
                f"{source.rasters[scales.argmax()].header.path} is {scales.max() / network.own_scale:.0f} of the "
                "model's chips across, so one label would mean little. Give --out a .tif file, for a map."
            )
        logits = self.classify_images(data, recipe)
        rows = ((raster, scores.probabilities(own[None], multi_label)[0]) for raster, own in logits)
        if path:
            tables.write_labels(path, rows, network.classes, multi_label, probabilities)
            return path
        results: Any = np.stack([shares for _, shares in rows])
        if not probabilities:
            names = (tables.chosen_names(shares, network.classes, multi_label) for shares in results)
            results = [own if multi_label else next(iter(own), None) for own in names]
        return results[0] if getattr(images, "ndim", 0) == 3 else results

    def _rows(
        self, data: Input, rasters: list[Raster], recipe: Recipe, travel: int
    ) -> Iterator[tuple[Raster, np.ndarray]]:
        """Each whole image with its result, which is NaN if it has no valid pixel. It travels at up to `travel`."""
        source = dataclasses.replace(data.source, sampler=ImageSampler(rasters, travel))
        runner = dataclasses.replace(self.programs.runner, batch_size=min(self._batch_size(recipe, 0), len(rasters)))
        results = runner.over(source, data.ground, self.programs[recipe]).samples()
        for raster, own in zip(rasters, results, strict=True):
            yield raster, np.where(own["has_pixels"], own["map"][0, 0], np.nan)

    def _tiles(self, data: Input, stride: int) -> dict[int, list[Raster]]:
        """The images, large ones in tiles, by the input size at which they have a g that the model knows."""
        network, groups, known = self.network, dict[int, list[Raster]](), self.network.weights.scale_range
        for raster in data.source.rasters:
            extent, path, size = (raster.header.height, raster.header.width), raster.header.path, network.input_size
            side = network.window(raster.mean_gsd, path) if max(extent) > _LARGEST_IMAGE else max(extent)
            height, width = (min(side, each) for each in extent)
            scale = data.ground.relative(raster.mean_gsd) * (height * width) ** 0.5 / size
            if known and meaning.is_far_outside(scale, known):
                size = max(round(size * scale / network.own_scale / stride), 1) * stride
            if size > _LARGEST_IMAGE:
                raise UserError(f"At the model's GSD, {path} would be {size:,} pixels across. Cut it smaller.")
            corners = itertools.product(*(window_starts(each, side, side) for each in extent))
            groups.setdefault(size, []).extend(raster.part(top, left, height, width) for top, left in corners)
        if resampled := sum(len(own) for size, own in groups.items() if size != network.input_size):
            say(f"Resampling {counted(resampled, 'image')} to a GSD that the model knows.")
        return groups

    def _map_arrays(
        self, images: Images, data: Input, recipe: Recipe, finish: Classes | Features, overlap: float | None
    ) -> list[np.ndarray]:
        rasters = data.source.rasters
        if getattr(images, "ndim", 0) < 4:
            return next(self.create_map_jobs(data, [rasters], recipe, finish, overlap)).arrays()
        results = [
            job.arrays()
            for job in self.create_map_jobs(data, [[raster] for raster in rasters], recipe, finish, overlap)
        ]
        return list(map(np.stack, zip(*results, strict=True)))

    def _write_maps(
        self, data: Input, recipe: Recipe, finish: Classes | Features, overlap: float | None, out: Path, overwrite: bool
    ) -> Path:
        rasters = data.source.rasters
        paths, is_one = cog.paths_for(rasters, out), out.suffix.lower() in cog.SUFFIXES
        cog.refuse_inputs(list(map(probabilities_of, paths)), rasters)
        jobs = self.create_map_jobs(
            data, [rasters] if is_one else [[raster] for raster in rasters], recipe, finish, overlap
        )
        left = [(job, path) for job, path in zip(jobs, paths, strict=True) if is_one or not job.is_written(path)]
        for job, path in left:
            job.check_outputs(path, overwrite)
        if len(left) < len(paths):
            say(f"{counted(len(paths) - len(left), 'map')} in {out} were finished before.")
        for job, path in left if is_one else progress(left, desc="Mapping", unit=" files", delay=2):
            job.write(path, overwrite)
        return out

    def create_map_jobs(
        self, data: Input, groups: list[list[Raster]], recipe: Recipe, finish: Classes | Features, overlap: float | None
    ) -> Iterator[MapJob]:
        network, runner, windows = self.network, self.programs.runner, set[int]()
        is_coarse = recipe.output == "logits" and network.task == "classify"
        overlap = (0 if is_coarse else 1 / 3) if overlap is None else overlap
        if not 0 <= overlap <= 0.9:
            raise UserError(f"--overlap is {overlap}. Give a share of the window, from 0 to 0.9.")
        for mosaic in (Mosaic.of(rasters, data.source.select) for rasters in groups):
            window = network.window(mosaic.gsd, name := mosaic.rasters[0].header.path)
            if window not in windows:
                network.note_resampling(window, name)
                windows.add(window)
            sliding = Sliding(window, max(round(window * (1 - overlap)), 1))
            if is_coarse:
                sliding = sliding._replace(cell=sliding.stride)
            elif recipe.output == "patches":  # Windows start on whole patches, so that only like is blended with like.
                points = -(-recipe.size // network.encoder(runner.compute).strides[-1])
                cell = max(round(window / points), 1)
                sliding = Sliding(points * cell, max(round(points * (1 - overlap)), 1) * cell, cell)
            relative, size = data.ground.relative(mosaic.gsd), self._batch_size(recipe, window)
            options = recipe, runner.compute.dtype
            yield MapJob(network, mosaic, sliding, self.programs[recipe], finish, relative, runner.mesh, size, options)

    def _batch_size(self, recipe: Recipe, window: int) -> int:
        views = len(VIEWS[recipe.augment])
        return self.options.batch_size or usual_batch_size(round(max(recipe.size * views**0.5, window)))


def _by_image(rasters: list[Raster], rows: Iterable[tuple[Raster, np.ndarray]], width: int) -> np.ndarray:
    """The mean over each image's tiles."""
    places, (sums, counts) = (
        {r.header.path: n for n, r in enumerate(rasters)},
        np.zeros((2, len(rasters), width), np.float32),
    )
    for tile, features in rows:
        sums[places[tile.header.path]] += np.nan_to_num(features)
        counts[places[tile.header.path]] += np.isfinite(features)
    return np.where(counts > 0, sums / counts.clip(1), np.nan)


def _destination(out: PathLike | None, table_suffixes: tuple[str, ...], overwrite: bool) -> Path | None:
    """A file, or else a folder."""
    if out is None:
        return None
    path, suffixes = storage.resolve_output_path(out), (*table_suffixes, *cog.SUFFIXES)
    if path.suffix.lower() in suffixes:
        return storage.output_file(path, overwrite)
    if path.is_file() or (path.suffix[1:].isalpha() and not path.is_dir()):
        raise UserError(f"--out is {out}. Name a {' or '.join(suffixes[:-1])} file, or a folder.")
    return path
