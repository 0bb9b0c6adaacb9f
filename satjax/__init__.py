"""Vision transformers for Earth imagery. Importing this package does not start JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from satjax.errors import UserError

if TYPE_CHECKING:
    from satjax.config import load_config
    from satjax.data.packing import pack
    from satjax.inference.evaluation import evaluate
    from satjax.inference.probing import probe
    from satjax.model import load
    from satjax.planning import plan
    from satjax.prepare.sar import sar
    from satjax.prepare.stack import stack
    from satjax.run import train
    from satjax.splitting import audit, split

__version__ = "0.2.0"
__all__ = [
    "UserError",
    "audit",
    "evaluate",
    "load",
    "load_config",
    "pack",
    "plan",
    "probe",
    "sar",
    "split",
    "stack",
    "train",
]
_HOMES = {
    "audit": "satjax.splitting",
    "evaluate": "satjax.inference.evaluation",
    "load": "satjax.model",
    "load_config": "satjax.config",
    "pack": "satjax.data.packing",
    "plan": "satjax.planning",
    "probe": "satjax.inference.probing",
    "sar": "satjax.prepare.sar",
    "split": "satjax.splitting",
    "stack": "satjax.prepare.stack",
    "train": "satjax.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'satjax' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
