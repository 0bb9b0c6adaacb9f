"""A saved model as functions of normalised images, and what it expects of them."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import path_aware_map
from jax import Array

from satjax.data.types import Band, takes_coordinates
from satjax.errors import UserError
from satjax.geo.raster import Options
from satjax.messages import say
from satjax.models.classifier import named_classifier
from satjax.models.encoder import Encoder
from satjax.models.named import named_encoder
from satjax.models.segmenter import named_segmenter
from satjax.models.training import STATE, Training
from satjax.ops.compute_config import Compute
from satjax.tasks.task import Tree, Variables
from satjax.weights import adapt, meaning
from satjax.weights.model_folder import from_tensors
from satjax.weights.pretrained import Pretrained

PUBLISHED_SIZE = 224
LARGEST_WINDOW = 4096
_MOST_TIMES_ENLARGED = 16
Apply = Callable[[Tree, Array, Array], Any]  # From weights, images and their position scale g.


@dataclasses.dataclass(frozen=True)
class Network:
    weights: Pretrained

    @classmethod
    def announced(cls, weights: Pretrained) -> "Network":
        if weights.description and weights.description["synthetic"]:
            say("This model was trained on synthetic demo data.")
        return cls(weights)

    @property
    def description(self) -> dict[str, Any]:
        return self.weights.description or {}

    @property
    def task(self) -> str | None:
        """None for an encoder without a head that predicts classes."""
        return self.weights.task if self.description and self.weights.task in ("classify", "segment") else None

    @property
    def bands(self) -> tuple[str, ...]:
        return tuple(band.name for band in self.weights.bands if band.name != "-")

    @property
    def classes(self) -> list[str]:
        return [each["name"] for each in self.description["classes"]]

    @property
    def nodata(self) -> float | None:
        """The nodata value of pixels without a file: what the training files declared, or else `data.nodata`."""
        declared_nodata = self.description.get("declared_nodata")
        given_nodata = Options.parse(None, None, self.description.get("nodata"), "").nodata
        return given_nodata if declared_nodata is None else declared_nodata

    def inherit_categorical_flags(self, bands: Sequence[Band]) -> tuple[Band, ...]:
        """Returns `bands` marked as in the model's training, so that each is resampled as the model learned it."""
        flags = {band.name: band.categorical for band in self.weights.bands} if self.description else {}
        return tuple(dataclasses.replace(band, categorical=flags.get(band.name, band.categorical)) for band in bands)

    @property
    def takes_coordinates(self) -> bool:
        return takes_coordinates(self.weights.model)

    @property
    def input_size(self) -> int:
        return self.weights.model.get("input_size", PUBLISHED_SIZE)

    @property
    def usual_window(self) -> int:
        return self.description["crop_size"] if self.task == "segment" else self.input_size

    @property
    def trained_scales(self) -> tuple[float, float] | None:
        """The range of g in training. Our own models know it even without a GSD encoding."""
        return tuple(self.description["gsd"]["scale_range"]) if self.description else self.weights.scale_range

    @property
    def own_scale(self) -> float:
        """The g of its usual input: a whole training chip, or else pixels at the training data's own GSD."""
        if not self.description:
            return self.weights.native_scale
        low, high = self.description["gsd"]["scale_range"]
        native = self.description["gsd"]["unknown"] * self.usual_window / self.input_size
        return high if self.task == "classify" else min(max(native, low), high)

    def window(self, gsd: float | None, name: str) -> int:
        """The side, in pixels of this GSD, of what the model sees at once. The reference GSD never moves."""
        relative = meaning.inherited_ground(self.weights, gsd).unknown
        low, high = self.trained_scales or (0, math.inf)
        if self.task != "classify" and low / 1.05 <= relative * self.usual_window / self.input_size <= high * 1.05:
            return self.usual_window
        window = self.own_scale * self.input_size / relative
        if not max(self.usual_window / _MOST_TIMES_ENLARGED, 2) <= window <= LARGEST_WINDOW:
            raise UserError(
                f"At the GSD of {name}, the model's window would be {window:,.0f} pixels. "
                "Resample the images, or correct their georeferencing."
            )
        return round(window)

    def note_other_ground(self, scales: np.ndarray | float) -> None:
        """Counts the whole images whose g, in `scales`, is far from training's. No resampling changes their extent."""
        if not (trained_range := self.weights.scale_range):
            return
        if outliers := [scale for scale in np.ravel(scales).tolist() if meaning.is_far_outside(scale, trained_range)]:
            subject = "These images cover" if len(outliers) == np.size(scales) else f"{len(outliers):,} images cover"
            say(
                f"{subject} more or less ground than those of training: "
                f"g is {np.median(outliers):.3g}, not {trained_range[0]:.3g} to {trained_range[1]:.3g}."
            )

    def note_resampling(self, window: int, name: str) -> None:
        if self.task != "classify" and window != self.usual_window:
            say(f"The GSD of {name} is not the model's, so it is resampled by {self.usual_window / window:.3g}.")

    @functools.cached_property
    def identity(self) -> object:
        """Tells it from another model, without reading all of its weights."""
        return self.description, [zlib.crc32(x.ravel()[:4096].tobytes()) for x in self.weights.tensors.values()]

    def require_head(self, instead: str) -> None:
        if not self.task:
            raise UserError(f"{self.weights.origin['source']} is not a satjax classifier or segmenter. {instead}")

    def module(self, compute: Compute) -> nn.Module:
        named = named_segmenter if self.task == "segment" else named_classifier
        return named(len(self.classes), compute, **self.weights.model)

    def variables(self) -> Variables:
        """Of the whole classifier or segmenter, on the host."""
        example = *self._example(2 * self.takes_coordinates), Training(jnp.zeros(1))
        made = jax.eval_shape(lambda: self.module(Compute()).init(jax.random.key(0), *example))
        like = Variables(made["params"], made.get(STATE, {}), {})
        return like.filled(from_tensors(self.weights.tensors, like.saved))

    def logits(self, compute: Compute) -> Apply:
        """It takes `variables`, and gives [batch, classes], or a segmenter's coarse [batch, rows, columns, classes]."""
        module = self.module(compute)

        def apply(variables: Variables, images: Array, scale: Array) -> Any:
            result: Any = module.apply({"params": variables.params, STATE: variables.state}, images, scale)
            return result[0] if self.task == "segment" else result

        return apply

    def encoder(self, compute: Compute) -> Encoder:
        keys: dict[str, Any] = self.weights.model | {"input_size": self.input_size}
        return named_encoder(compute=compute, **keys)

    def encoder_weights(self) -> Tree:
        """Returns its collections. One without a final norm, as under UperNet, gets one of weight 1 and bias 0."""
        like = jax.eval_shape(
            lambda: self.encoder(Compute()).init(jax.random.key(0), *self._example(), method="features")
        )
        tensors = adapt.fit_encoder(self.weights, like, self.bands).tensors

        def tensor(path: Any, leaf: Any) -> np.ndarray:
            return tensors.get(path, np.full(leaf.shape, path[-1] == "weight", np.float32))

        return path_aware_map(tensor, like)

    def _example(self, more_bands: int = 0) -> tuple[Array, Array]:
        return jnp.zeros((1, self.input_size, self.input_size, len(self.bands) + more_bands)), jnp.ones(1)
