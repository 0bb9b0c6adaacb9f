"""Writes an export, runs it against the JAX model, and keeps it only if they agree."""

import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from satjax import __version__, storage
from satjax.errors import RunError, UserError
from satjax.export import pytorch
from satjax.export.card import model_card
from satjax.export.function import Exported, Outputs
from satjax.inference.network import Network
from satjax.tracing import Trace
from satjax.weights import model_folder

_LARGEST_RELATIVE_DIFFERENCE = 1e-3
_LARGEST_SINGLE_FILE = 2**31 - 2**24  # Of Protocol Buffers and of FlatBuffers.
_MIN_EXTERNAL_TENSOR_BYTES = 1024  # ONNX's default. Shape inference needs the small constants in the graph.
_CARD = "README.md"


class Written(NamedTuple):
    exported: Exported
    usage: str
    runtime: str
    run: Callable[[np.ndarray], Outputs] | None  # None if the runtime is not installed.


def export(
    network: Network, out: storage.PathLike, kind: str, overwrite: bool, keys: str | None = None, deepness: bool = False
) -> dict[str, Any]:
    if not network.description:
        raise UserError(
            f"{network.weights.origin['source']} is not a satjax model. Export a workdir or a model folder."
        )
    if kind not in ("safetensors", *_WRITERS) or keys not in (None, "timm", "scalemae", "mmseg"):
        raise UserError(f"--format is one of safetensors, {', '.join(_WRITERS)}; --keys one of timm, scalemae, mmseg.")
    if (keys and kind != "torch") or (deepness and kind != "onnx"):
        raise UserError("--keys is for --format torch, and --deepness for --format onnx.")
    out = storage.resolve_output_path(out)
    if kind == "safetensors":
        return _folder(network, out, overwrite)
    if kind == "torch" and out.suffix not in (".pth", ".pt", ".bin"):
        raise UserError(f"--out is {out}. Name a .pth file.")
    card_path = out.with_name(f"{out.name}.md")
    data_paths = [_get_external_data_path(out)] if kind == "onnx" else []
    paths = [storage.output_file(path, overwrite) for path in (out, *data_paths, card_path)]
    with storage.publish_outputs(paths, overwrite) as staging_directory:
        written = _WRITERS[kind](Exported(network, deepness), staging_directory / out.name, keys)
        difference = written.run and _difference(written)
        storage.write_text(staging_directory / card_path.name, model_card(written.exported, written.usage))
    files = [str(path) for path in paths if path.exists()]
    return {"files": files, "runtime": written.runtime, "difference": difference}


def _get_external_data_path(onnx_path: Path) -> Path:
    return onnx_path.with_name(f"{onnx_path.name}.data")


def _difference(written: Written) -> float:
    assert written.run
    pixels, expected = written.exported.trial()
    found = written.run(pixels)
    differences = {name: float(np.abs(np.asarray(own) - expected[name]).max()) for name, own in found.items()}
    for name, difference in differences.items():
        if not difference <= _LARGEST_RELATIVE_DIFFERENCE * max(np.abs(expected[name]).max(), 1):
            raise RunError(
                f"In {written.runtime}, the {name} are {difference:.2g} off the JAX model's. Nothing was written."
            )
    return max(differences.values())


def _folder(network: Network, out: Path, overwrite: bool) -> dict[str, Any]:
    ours = {model_folder.WEIGHTS, model_folder.DESCRIPTION, _CARD}
    held = {each.name for each in out.iterdir()} if out.is_dir() else {out.name} if out.exists() else set()
    if held and held != ours:
        raise UserError(f"{out} holds something other than an export. Choose another --out.")
    call = 'predict("image.tif", "result.tif")' if network.task else 'embed("images/", "features.parquet")'
    with storage.publish_outputs([out], overwrite) as staging_directory:
        partial = staging_directory / out.name
        model_folder.save_model(partial, network.weights.tensors, network.description)
        storage.write_text(
            partial / _CARD, model_card(Exported(network), f"import satjax\n\nsatjax.load({out.name!r}).{call}")
        )
        read = model_folder.load_model(partial)[0]
    difference = max(float(np.abs(read[name] - tensor).max()) for name, tensor in network.weights.tensors.items())
    return {"files": [str(out)], "runtime": "satjax", "difference": difference}


def _torch(exported: Exported, path: Path, keys: str | None) -> Written:
    network = exported.network
    keys = keys or ("mmseg" if network.task == "segment" else "timm")
    state = pytorch.state_dict(network, keys)
    exported = Exported(network, encoder_only=keys == "timm" and network.task == "segment", resizes=False)
    state.save(path, network.description | ({"task": "encoder"} if exported.encoder_only else {}))
    output = "logits" if exported.has_head else "patches" if keys == "mmseg" else "features"

    def run(pixels: np.ndarray) -> Outputs:
        """By the very code that the user is given."""
        names: dict[str, Any] = {}
        exec(state.usage(network, str(path), exported.nodata), names)
        return {output: names["run"](names["torch"].tensor(pixels)).numpy()}

    is_installed = keys != "scalemae" and importlib.util.find_spec(state.runtime)
    return Written(
        exported, state.usage(network, path.name, exported.nodata), state.runtime, run if is_installed else None
    )


def _onnx(exported: Exported, path: Path, keys: str | None) -> Written:
    if not importlib.util.find_spec("onnx"):
        raise UserError('An ONNX export needs the onnx extra: pip install ".[onnx]" in satjax\'s folder.')
    import onnx

    from satjax.export.onnx_graph import to_onnx

    metadata = {"satjax": exported.facts()} | (_deepness_metadata(exported) if exported.deepness else {})
    weights = exported.weights()
    model = to_onnx(Trace.of(exported.batched, weights, exported.example()), weights)
    model.producer_name, model.producer_version = "satjax", __version__
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) > _LARGEST_SINGLE_FILE:
        # Not `save_as_external_data`, which refuses if the working directory has a file of that name.
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) >= _MIN_EXTERNAL_TENSOR_BYTES:
                onnx.external_data_helper.set_external_data(tensor, _get_external_data_path(path).name)
    onnx.save(model, path, "protobuf")
    names = [output.name for output in model.graph.output]

    def run(pixels: np.ndarray) -> Outputs:
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, {"pixels": pixels}), strict=True))

    usage = (
        f"import onnxruntime\n\n{_input_comment(exported)}\n"
        f'{", ".join(names)}, = onnxruntime.InferenceSession({path.name!r}).run(None, {{"pixels": pixels}})'
    )
    return Written(exported, usage, "ONNX Runtime", run if importlib.util.find_spec("onnxruntime") else None)


def _deepness_metadata(exported: Exported) -> dict[str, Any]:
    network = exported.network
    if network.task != "segment" or network.weights.dtype != "uint8":
        raise UserError("--deepness is for segmenters of 8-bit imagery, which is what the plugin reads.")
    metadata = {"model_type": "Segmentor", "class_names": dict(enumerate(network.classes)), "tiles_overlap": 33}
    # The plugin's manual gives the first spelling, and its code reads the second.
    metadata |= dict.fromkeys(("tiles_size", "tile_size"), exported.shape[-1])
    return metadata | {"seg_thresh": 0.0} | ({"resolution": round(100 * exported.gsd, 2)} if exported.gsd else {})


def _stablehlo(exported: Exported, path: Path, keys: str | None) -> Written:
    weights = exported.weights()
    if sum(leaf.nbytes for leaf in jax.tree.leaves(weights)) > _LARGEST_SINGLE_FILE:
        raise UserError("A StableHLO file holds at most 2 GB of weights. Export this model as ONNX.")
    function = jax.jit(lambda pixels: exported.batched(weights, pixels))
    path.write_bytes(jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(exported.example()).serialize())
    usage = (
        f"import pathlib\n\nimport jax\n\n{_input_comment(exported)}\n"
        f"outputs = jax.export.deserialize(bytearray(pathlib.Path({path.name!r}).read_bytes())).call(pixels)"
    )
    return Written(
        exported, usage, "jax.export", lambda x: jax.export.deserialize(bytearray(path.read_bytes())).call(x)
    )


def _input_comment(exported: Exported) -> str:
    values = "stored values over 255" if exported.deepness else "stored values, not normalised"
    return f"# pixels: float32 [batch, {', '.join(map(str, exported.shape))}], {values}."


_WRITERS = {"torch": _torch, "onnx": _onnx, "stablehlo": _stablehlo}
