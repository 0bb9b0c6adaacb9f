"""Runs the official code's test case through satjax's own training step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks import golden
from satjax.config import load_config
from satjax.data.types import Band, Batch
from satjax.models.patches import from_patches
from satjax.ops.compute_config import Compute
from satjax.tasks.build import build_task
from satjax.tasks.masked import Views
from satjax.tasks.scalemae import ScaleMAETask
from satjax.tasks.task import Tree, Variables
from satjax.training.step import Program, State
from satjax.weights.model_folder import from_tensors, to_tensors

# The largest relative error allowed in any output or gradient.
BOUNDS = {"float32": 1e-4, "bfloat16": 5e-2}
_GOLDEN_MODEL = {
    "model.name": "vit-pico/16",
    "model.input_size": 112,
    "model.decoder_width": 16,
    "model.decoder_depth": 2,
    "model.decoder_heads": 2,
    "model.head_width": 24,
    "data.min_area": 1.0,
    "data.flip": False,
}
# Its state is the last gradient, and it moves nothing.
_KEEP_GRADIENT = optax.GradientTransformation(
    optax.tree.zeros_like, lambda gradient, state, params=None: (optax.tree.zeros_like(gradient), gradient)
)


class _GoldenTask(ScaleMAETask):
    def views(self, batch: Batch, keys: Array) -> Views:
        visible, hidden = (jnp.asarray(golden.patch_numbers(flag))[batch.number] for flag in (False, True))
        return super().views(batch, keys)._replace(visible=visible, hidden=hidden)

    def predict(self, variables: Variables, batch: Batch, keys: Array) -> dict[str, Array]:
        views, encoder = self.views(batch, keys), self.model.encoder.bind({"params": variables.params["encoder"]})
        decoded = self.decode(variables.params, views)
        drawn = self.draw(decoded, jnp.broadcast_to(jnp.arange(49), (len(keys), 49)))
        images = {"input": views.image, **{name: from_patches(patches, 7) for name, patches in drawn.items()}}
        return {
            **{name: image[:, ::7, ::7].transpose(0, 3, 1, 2) for name, image in images.items()},
            "encoder_cls": encoder(views.image, views.scale, views.visible)[:, 0],
            "unmasked_cls": encoder(views.image, views.scale)[:, 0],
            "decoder": decoded.tokens.reshape(len(keys), 49, -1),
        }


def run(compute: Compute, copies: int = 1, micro_batches: int = 1) -> tuple[dict[str, float], str]:
    """The relative error of each output and gradient, and the compiled step's text.

    `copies` repeats the two samples, which leaves the mean loss as it is but gives the heads several chunks.
    """
    bands = [Band(f"band{index}", mean=128, std=40) for index in range(5)]
    built = build_task(load_config("scalemae_5band", _GOLDEN_MODEL), bands, compute)
    task = _GoldenTask(**{field.name: getattr(built, field.name) for field in dataclasses.fields(built)})

    inputs, number = golden.section("in"), np.tile(np.arange(2, dtype=np.uint32), copies)
    pixels = inputs["target_uint8"].transpose(0, 2, 3, 1)[number]
    ones = np.ones(len(number), np.float32)
    gsd = inputs["g"][number] * 111 / 223  # The input's 112 pixels span the crop's 224.
    batch = Batch(pixels, np.ones(pixels.shape[:3], bool), np.full(len(number), 224, np.int32), gsd, number, ones)
    program = Program(task, _KEEP_GRADIENT, batch, micro_batches)
    params: Tree = from_tensors(golden.section("weights"), program.shapes.variables.params)
    state = State(Variables(params, {}, {}), jax.tree.map(np.zeros_like, params), jax.random.key(0))

    outputs = {name: np.asarray(value)[-2:] for name, value in program.predict(state, batch).items()}
    step = program.step.lower(state, batch).compile()
    state, metrics = step(state, batch)
    outputs["loss"] = np.asarray(metrics["loss"].sum / metrics["loss"].count)
    return golden.errors(outputs, to_tensors(state.optimiser)), step.as_text() or ""
