"""The function that every export stands for: from raw pixels [batch, bands, height, width] to named outputs."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from satjax.data import preprocessing
from satjax.geo.validity import compute_valid_mask
from satjax.inference.network import Network
from satjax.models.segmenter import enlarged
from satjax.ops.compute_config import Compute
from satjax.tasks.task import Tree

Outputs = dict[str, Any]
_TEST_IMAGES = 2


@dataclasses.dataclass(frozen=True)
class Exported:
    """The window and g are the model's own. With `deepness`, pixels come divided by 255 and probabilities go out."""

    network: Network
    deepness: bool = False
    encoder_only: bool = False
    resizes: bool = True  # Whether it takes the window in the training files' pixels, or at the network's own size.

    @property
    def has_head(self) -> bool:
        return bool(self.network.task) and not self.encoder_only

    @property
    def channels(self) -> tuple[str, ...]:
        """Coordinates are in degrees, and fill their channels."""
        return self.network.bands + ("latitude", "longitude") * (self.has_head and self.network.takes_coordinates)

    @property
    def shape(self) -> tuple[int, int, int]:
        side = self.network.usual_window if self.resizes else self.network.input_size
        return len(self.channels), side, side

    @property
    def gsd(self) -> float | None:
        """Of the input's pixels, in metres."""
        network, reference = self.network, self.network.description["gsd"]["reference"]
        return reference and float(f"{reference * network.own_scale * network.input_size / self.shape[-1]:.6g}")

    @property
    def nodata(self) -> float | None:
        nodata = self.network.nodata
        return None if nodata is None or math.isnan(nodata) else nodata

    @property
    def categorical_bands(self) -> list[int]:
        return [index for index, band in enumerate(self.network.weights.bands) if band.categorical]

    def weights(self) -> Tree:
        return self.network.variables() if self.has_head else self.network.encoder_weights()

    def preprocess_input(self, pixels: Array, compute: Compute) -> Array:
        """Returns the network's input. As in `Raster.read`, the values determine which pixels are valid."""
        bands = self.network.weights.bands
        stored = pixels[:, : len(bands)].transpose(0, 2, 3, 1)
        stored = jnp.round(255 * stored) if self.deepness else stored  # The plugin divides 8-bit integers by 255.
        valid = compute_valid_mask(stored, [self.nodata] * len(bands), categorical_bands=self.categorical_bands)
        window_size = self.shape[-1]
        plan = None
        if window_size != self.network.input_size:
            lengths = jnp.full((2, len(pixels)), window_size, jnp.float32)
            plan = preprocessing.create_box_plan(0 * lengths, lengths, self.network.input_size, window_size)
        return preprocessing.preprocess_pixels(stored, valid, bands, plan, compute)[0]

    def __call__(self, weights: Tree, pixels: Array, compute: Compute) -> Outputs:
        images = self.preprocess_input(pixels, compute)
        scale = jnp.full(len(pixels), self.network.own_scale)
        if not self.has_head:
            pooled, pyramid = self.network.encoder(compute).bind(weights).features(images, scale)
            return {"features": pooled, "patches": pyramid[-1].transpose(0, 3, 1, 2)}
        place = pixels[:, -2:, 0, 0] if self.network.takes_coordinates else None
        logits = self.network.logits(compute)(weights, preprocessing.append_coordinates(images, place), scale)
        logits = enlarged(logits, *self.shape[1:]) if self.network.task == "segment" else logits
        return {"probabilities": jax.nn.softmax(logits, 1)} if self.deepness else {"logits": logits}

    def batched(self, weights: Tree, pixels: Array) -> Outputs:
        """In textbook operations, for a batch whose size need not be known."""
        return jax.vmap(lambda one: jax.tree.map(lambda x: x[0], self(weights, one[None], Compute(plain=True))))(pixels)

    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (1 if self.deepness else jax.export.symbolic_shape("batch")[0], *self.shape), jnp.float32
        )

    def trial(self) -> tuple[np.ndarray, Outputs]:
        """Pixels like the training data's, and the outputs of the model as satjax itself runs it, in float32."""
        weights, count = self.network.weights, len(self.network.bands)
        spreads = np.hstack(
            [
                preprocessing.get_statistics(weights.bands),
                weights.tensors.get("coordinates", np.zeros((2, 0), np.float32)),
            ]
        )
        mean, std = spreads[:, : len(self.channels), None, None]
        noise = np.random.default_rng(0).standard_normal(
            (1 if self.deepness else _TEST_IMAGES, *self.shape), np.float32
        )
        pixels, compute = mean + std * noise, Compute(platform=jax.default_backend())
        pixels = pixels.round() if self.deepness else pixels
        nodata = np.nan if self.nodata is None else self.nodata
        pixels[:, :count, :2, :3] = nodata
        pixels[:, 0, -1, -3:] = nodata, np.nan, np.inf  # In one band only.
        pixels /= 255 if self.deepness else 1
        return pixels, jax.device_get(jax.jit(lambda weights, x: self(weights, x, compute))(self.weights(), pixels))

    def facts(self) -> dict[str, Any]:
        network = self.network
        own = {"window": self.shape[-1], "gsd": self.gsd, "g": network.own_scale, "bands": list(self.channels)}
        band_info = [dataclasses.asdict(band) for band in network.weights.bands]
        return own | {
            "band_info": band_info,
            "nodata": self.nodata,
            "divided_by": 255 if self.deepness else 1,
            "model": network.description,
        }
