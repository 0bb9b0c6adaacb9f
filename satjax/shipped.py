"""The configs that come with satjax. It imports nothing heavy, so that `--help` can list them."""

from pathlib import Path


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # In a checkout.
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}
