"""Encoders by name."""

import re

from satjax.errors import UserError
from satjax.models import resnet, sat_vit, swin, t2t, vit
from satjax.models.encoder import Encoder
from satjax.ops.compute_config import Compute


def named_encoder(
    name: str,
    compute: Compute,
    *,
    input_size: int = 224,
    gsd_encoding: bool = False,
    position_table: bool = False,
    pooling: str = "cls",
    window: int = 7,
    pad_first: bool = True,
    norm_epsilon: float | None = None,
    **other_keys: object,
) -> Encoder:
    """The encoder called `name`, such as "vit-l/16". It takes a config's or a saved model's `model` keys."""
    if pooling not in ("cls", "mean", "mean_then_norm"):
        raise UserError(f"model.pooling is {pooling!r}. Use cls, mean or mean_then_norm.")
    if gsd_encoding and position_table and re.match("vit|t2t", name.lower()):
        raise UserError("model.gsd_encoding and model.position_table are both true. Choose one.")

    def transformer(kind: type[vit.ViT], patch: int, epsilon: float, *sizes: int) -> Encoder:
        return kind(
            **dict(zip(("width", "depth", "heads", "mlp_ratio"), sizes, strict=False)),  # type: ignore[arg-type]
            patch=patch,
            epsilon=norm_epsilon or epsilon,
            compute=compute,
            table=input_size // patch if position_table else None,
            pooling=pooling,
            gsd_positions=gsd_encoding,
        )

    if (match := re.fullmatch(r"vit-([a-z]+)/([1-9]\d*)", name.lower())) and match[1] in vit.SIZES:
        return transformer(vit.ViT, int(match[2]), 1e-6, *vit.SIZES[match[1]])
    if (match := re.fullmatch(r"t2t-vit-(\w+)", name.lower())) and match[1] in t2t.SIZES:
        return transformer(t2t.T2T, 16, 1e-5, *t2t.SIZES[match[1]])
    if match := re.fullmatch(r"sat-vit/([1-9]\d*)", name.lower()):
        options = {"patch": int(match[1]), "epsilon": norm_epsilon or 1e-6, "compute": compute}
        return sat_vit.SatViT(width=64, depth=8, heads=4, table=input_size // int(match[1]), **options)  # type: ignore[arg-type]
    if name.lower() in resnet.SIZES:
        width, depths = resnet.SIZES[name.lower()]
        return resnet.ResNet(width=width, patch=1, compute=compute, depths=depths)
    if (match := re.fullmatch(r"swin-([a-z]+)", name.lower())) and match[1] in swin.SIZES:
        width, heads, depths = swin.SIZES[match[1]]
        return swin.Swin(
            width=width,
            patch=4,
            epsilon=norm_epsilon or 1e-5,
            compute=compute,
            heads=heads,
            depths=depths,
            window=window,
            pad_first=pad_first,
            gsd_positions=gsd_encoding,
        )
    others = *(f"swin-{size}" for size in swin.SIZES), *(f"t2t-vit-{size}" for size in t2t.SIZES), *resnet.SIZES
    raise UserError(
        f"No encoder is named {name!r}. Use vit-SIZE/PATCH, such as vit-l/16, with a SIZE of {', '.join(vit.SIZES)}; "
        f"sat-vit/PATCH; or one of {', '.join(others)}."
    )


def can_encode_gsd(name: str) -> bool:
    return not name.lower().startswith(("resnet", "sat-vit"))
