"""A class for each pixel, from any encoder."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from satjax import resize
from satjax.errors import UserError
from satjax.models import upernet
from satjax.models.encoder import Encoder
from satjax.models.named import named_encoder
from satjax.models.training import Training
from satjax.models.vit import ViT
from satjax.ops.compute_config import Compute

HEADS = ("upernet", "narrow", "linear")
_NARROW_WIDTH, _SWIN_WIDTH = 256, 512


class Segmenter(nn.Module):
    """UperNet, `width` wide. Without a width, a linear layer on the encoder's last map."""

    encoder: Encoder
    classes: int
    width: int | None

    @nn.compact
    def __call__(self, images: Array, scale: Array, training: Training | None = None) -> list[Array]:
        """Coarse logits [batch, rows, columns, classes]: the main head's, and in training the auxiliary head's."""
        encoder, compute = self.encoder, self.encoder.compute
        maps = encoder.features(images, scale, training and training.of_encoder).pyramid
        if not self.width:
            return [upernet.LinearHead(self.classes, compute, name="decode_head.conv_seg")(maps[-1], None)]
        is_flat = len(set(encoder.strides)) == 1
        neck = (
            upernet.Neck(self.width, compute, name="neck")
            if is_flat
            else upernet.Norms(encoder.epsilon, compute, name="neck")
        )
        *finer, top = neck(maps)
        top = upernet.Level(top.computed(compute), top.size)
        logits = [upernet.UperNet(self.width, self.classes, compute, name="decode_head")([*finer, top], training)]
        if training:
            auxiliary = upernet.AuxiliaryHead(self.width // 4, self.classes, compute, name="auxiliary_head")
            logits.append(auxiliary(top.x, training.apart(1)))
        return logits


def enlarged(logits: Array, height: int, width: int) -> Array:
    """Coarse logits as [batch, classes, height, width]. With the classes last, a softmax would not fill a register."""
    rows, columns = resize.linear_matrix(height, logits.shape[1]), resize.linear_matrix(width, logits.shape[2])
    tall = jnp.einsum("yh,bhwk->bkyw", rows, logits, precision="highest")
    return jnp.einsum("bkyw,xw->bkyx", tall, columns, precision="highest")


def named_segmenter(classes: int, compute: Compute, *, head: str, head_width: int | None, **keys: Any) -> Segmenter:
    """From a config's or a saved model's `model` keys."""
    if head not in HEADS:
        raise UserError(f"model.head is {head!r}. Use one of {', '.join(HEADS)}.")
    encoder = named_encoder(compute=compute, **keys)
    if head == "linear":  # It reads the normalized last map, which "mean_then_norm" does not compute.
        return Segmenter(encoder.clone(pooling="mean") if isinstance(encoder, ViT) else encoder, classes, None)
    full = encoder.width if isinstance(encoder, ViT) else _SWIN_WIDTH
    width = head_width or (min(full, _NARROW_WIDTH) if head == "narrow" else full)
    if width % 4:
        raise UserError(f"model.head_width ({width}) must be a multiple of 4.")
    return Segmenter(encoder.clone(final_norm=False) if isinstance(encoder, ViT) else encoder, classes, width)
