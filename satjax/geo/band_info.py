"""The description of a band's meaning, and how rasters, JSON and command lines hold it."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

_CATEGORICAL_TAG, _VALUE_TYPE_TAG = "SATJAX_CATEGORICAL", "SATJAX_VALUE_TYPE"
# Band metadata by which CF files, ERDAS files and satjax's class maps mark codes.
_CODE_TAGS = r"flag_(values|masks|meanings)=.*|LAYER_TYPE=thematic|CLASS_\d+=.*"
# Quality and class bands of Sentinel-2, Landsat, HLS, MODIS and Planet products, as a word of the band's name.
_CATEGORICAL_WORDS = (
    r"scl|b?qa\d*|qa[a-z]+|qc|quality|flags?|c?fmask|udm2?|msk|(cloud|data|water)?mask"
    r"|class(es|ification)?|labels?|land_?cover|lulc"
)
_DIMENSIONLESS = "1"  # As in the CF conventions. It marks a band as declared although its scale is 1.
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_DECLARATION = rf"(?i)(?P<scale>{_NUMBER})?\s*(?P<unit>[a-z](?:[a-z ]|-(?=[a-z]))*)?\s*(?P<offset>[+-]{_NUMBER})?"


@dataclasses.dataclass(frozen=True)
class BandInfo:
    """A stored value times `scale`, plus `offset`, is in `unit`.

    Attributes:
      name: empty if the band has none.
      categorical: the values are class codes or bit flags, which must not be interpolated.
      value_type: the dtype that the values had before they were widened, as for 8-bit RGB in a uint16 stack.
    """

    name: str
    _: dataclasses.KW_ONLY
    unit: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    categorical: bool = False
    value_type: str | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Inverts `dataclasses.asdict`. Other keys are ignored, and missing ones take their defaults."""
        fields = {field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values}
        fields["name"] = values.get("name") or ""
        return cls(**fields)

    @property
    def is_declared(self) -> bool:
        """Whether a unit, scale or offset says what the stored values mean."""
        return bool(self.unit) or (self.scale, self.offset) != (1, 0)

    @property
    def normalized_unit(self) -> str:
        """The unit in lower case; empty for a dimensionless band."""
        unit = (self.unit or "").strip().lower()
        return "" if unit in (_DIMENSIONLESS, "none", "unitless", "dimensionless") else unit

    def apply_declaration(self, declaration: "BandInfo") -> Self:
        """Returns this band with what `declaration` adds. A scale or offset that the band declares is kept."""
        band = dataclasses.replace(self, categorical=self.categorical or declaration.categorical)
        if self.is_declared and (self.unit or (self.scale, self.offset) != (declaration.scale, declaration.offset)):
            return band
        return dataclasses.replace(band, unit=declaration.unit, scale=declaration.scale, offset=declaration.offset)

    def contradicts(self, declaration: "BandInfo") -> bool:
        """Returns whether `declaration` gives an encoding that `apply_declaration` would not take over."""
        band = self.apply_declaration(declaration)
        encodings = {(x.normalized_unit or band.normalized_unit, x.scale, x.offset) for x in (band, declaration)}
        return declaration.is_declared and len(encodings) > 1

    def format_declaration(self) -> str:
        """Returns text such as "ndsm@0.2m", or the name alone for a band that declares no encoding."""
        unit = self.unit if self.normalized_unit else ""
        offset = f"{self.offset:+.9g}" if self.offset else ""
        return f"{self.name}@{self.scale:.9g}{unit}{offset}" if self.is_declared else self.name

    def format_encoding(self, dtype: str) -> str:
        """Returns text such as "uint8 x 0.2 in m", for a band stored as `dtype`."""
        scale = f" x {self.scale:g}" if self.scale != 1 else ""
        offset = f" {'+' if self.offset > 0 else '-'} {abs(self.offset):g}" if self.offset else ""
        unit = f"in {self.unit}" if self.normalized_unit else "without a unit"
        return f"{self.value_type or dtype}{scale}{offset} {unit}"


def is_categorical_name(name: str) -> bool:
    """Returns whether `name` is that of a quality or class band, such as scl, qa_pixel or pixel_qa."""
    return bool(re.search(rf"(?:^|_)(?:{_CATEGORICAL_WORDS})(?:_|$)", name.lower()))


def parse_declaration(name: str, text: str) -> BandInfo | None:
    """Parses what follows the @ in ndsm@0.2m, red@0.0001-0.1 or scl@categorical. Returns None if it is malformed."""
    if text.strip().lower() == "categorical":
        return BandInfo(name, categorical=True)
    match = re.fullmatch(_DECLARATION, text.strip())
    if not match or not any(match.groups()) or not float(match["scale"] or 1):
        return None
    unit = match["unit"] and match["unit"].strip()
    band = BandInfo(name, unit=unit, scale=float(match["scale"] or 1), offset=float(match["offset"] or 0))
    return band if band.is_declared else BandInfo(name, unit=_DIMENSIONLESS)


def format_band_tags(band: BandInfo) -> dict[str, str]:
    """Returns the GDAL band metadata for the fields of `band` that GDAL has no property for."""
    tags = {_CATEGORICAL_TAG: "YES" if band.categorical else None, _VALUE_TYPE_TAG: band.value_type}
    return {key: value for key, value in tags.items() if value}


def read_band_info(dataset: Any) -> tuple[BandInfo, ...]:
    """Returns what the open rasterio `dataset` declares of each of its bands."""
    bands = []
    properties = zip(dataset.descriptions, dataset.units, dataset.scales, dataset.offsets, strict=True)
    for band_index, (description, unit, scale, offset) in enumerate(properties, 1):
        tags = dataset.tags(band_index)
        has_code_tag = any(re.fullmatch(_CODE_TAGS, f"{key}={value}") for key, value in tags.items())
        bands.append(
            BandInfo(
                description or tags.get("NETCDF_VARNAME", ""),
                unit=unit or None,
                scale=scale,
                offset=offset,
                categorical=_CATEGORICAL_TAG in tags or has_code_tag,
                value_type=tags.get(_VALUE_TYPE_TAG),
            )
        )
    return tuple(bands)


def write_band_info(dataset: Any, bands: Sequence[BandInfo]) -> None:
    """Stores `bands` in a rasterio `dataset` that is open for writing, so that `read_band_info` returns them."""
    dataset.descriptions = [band.name for band in bands]
    dataset.units = [band.unit or "" for band in bands]
    dataset.scales = [band.scale for band in bands]
    dataset.offsets = [band.offset for band in bands]
    for band_index, band in enumerate(bands, 1):
        if tags := format_band_tags(band):
            dataset.update_tags(band_index, **tags)
