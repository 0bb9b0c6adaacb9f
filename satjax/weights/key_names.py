"""Other libraries' names for our tensors, which are timm's."""

import re

import numpy as np

# Each is a pattern in their name and what replaces it, applied in order.
_HUGGING_FACE = (
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.(norm|mask_token)", r"patch_embed.\1"),
    (r"^encoder\.layer\.", "blocks."),
    (r"^encoder\.layers\.", "layers."),
    (r"^decoder\.decoder_(layers|encoder\.layer)\.", "decoder_blocks."),
    (r"^decoder\.(?=decoder_|mask_token)", ""),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(attention|self)\.", ".attn."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
)
# Their part of a name and ours, which exports use the other way round.
_MMSEG_PARTS = (
    ("patch_embed.projection.", "patch_embed.proj."),
    ("layers.", "blocks."),
    (".ln1.", ".norm1."),
    (".ln2.", ".norm2."),
    (".attn.attn.in_proj_", ".attn.qkv."),
    (".attn.attn.out_proj.", ".attn.proj."),
    (".ffn.blocks.0.0.", ".mlp.fc1."),
    (".ffn.blocks.1.", ".mlp.fc2."),
)
_MMSEG = ((r"^ln1\.", "norm."), *((re.escape(mmseg_name), name) for mmseg_name, name in _MMSEG_PARTS))
_TIMM = ((r"^(head\.)?fc\.", "head."),)
_RULES = {"huggingface": _HUGGING_FACE, "mmseg": _MMSEG, "timm": _TIMM}
_BUFFERS = ("relative_position_index", "attn_mask", "num_batches_tracked")  # They hold nothing learned.


def layout_of(names: list[str]) -> str:
    marks = {"huggingface": "embeddings.patch_embeddings.", "mmseg": "patch_embed.projection."}
    return next((layout for layout, mark in marks.items() if any(mark in name for name in names)), "timm")


def merges_end_stages(names: list[str]) -> bool:
    """True of Swins from Hugging Face and from the original code. In timm, each merge begins the next stage."""
    return any("layers.0.downsample." in name for name in names)


def to_our_names(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    rules, shift = _RULES[layout_of(list(tensors))], merges_end_stages(list(tensors))

    def ours(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return re.sub(r"(?<=^layers\.)\d+(?=\.downsample)", lambda stage: str(int(stage[0]) + shift), name)

    named = {ours(name): tensor for name, tensor in tensors.items() if not name.endswith(_BUFFERS)}
    for query in [name for name in named if ".attn.query." in name]:
        parts = [query.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if all(part in named for part in parts):
            named[query.replace(".query.", ".qkv.")] = np.concatenate([named.pop(part) for part in parts])
    if "norm.weight" not in named:  # timm has one final norm, which it calls fc_norm if it follows the pooling.
        named = {re.sub(r"^fc_norm\.", "norm.", name): tensor for name, tensor in named.items()}
    return named


def mmseg_name(name: str) -> str:
    """For one of a ViT's tensors."""
    for theirs, ours in reversed(_MMSEG_PARTS):
        name = name.replace(ours, theirs)
    return "backbone." + re.sub(r"^norm\.", "ln1.", name)
