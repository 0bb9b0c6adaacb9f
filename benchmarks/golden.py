"""The official Scale-MAE code's values for a tiny model. See tests/golden/README.md."""

from pathlib import Path

import numpy as np
import safetensors.numpy

PATH = Path(__file__).parent.parent / "tests" / "golden" / "scalemae_tiny.safetensors"
_UNUSED = ("pos_embed", "decoder_pos_embed", "mask_token_decoder")


def section(name: str) -> dict[str, np.ndarray]:
    """The tensors under "weights", "in", "out" or "grads"."""
    tensors = {
        key.removeprefix(f"{name}/"): value
        for key, value in safetensors.numpy.load_file(PATH).items()
        if key.startswith(f"{name}/")
    }
    return {key: value for key, value in tensors.items() if key not in _UNUSED}


def patch_numbers(hidden: bool) -> np.ndarray:
    mask = section("in")["mask"]
    return np.nonzero(mask == hidden)[1].reshape(len(mask), -1)


def errors(outputs: dict[str, np.ndarray], gradients: dict[str, np.ndarray]) -> dict[str, float]:
    """Relative errors (the difference's norm over the norm) of `outputs`, and of every gradient."""
    wanted = section("out")
    pairs = {f"out/{key}": (value, wanted[key]) for key, value in outputs.items()}
    pairs |= {f"grads/{key}": (gradients[key], value) for key, value in section("grads").items()}
    for key, (found, expected) in pairs.items():
        if found.shape != expected.shape:
            raise ValueError(f"{key} has shape {found.shape}, not {expected.shape}")
    return {
        key: float(np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected))
        for key, (found, expected) in pairs.items()
    }
