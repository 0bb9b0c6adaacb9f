"""Builds the XML elements that all of satjax's VRTs have."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement

from rasterio.dtypes import dtype_rev, typename_fwd

from satjax.geo.band_info import BandInfo, format_band_tags


def add_band(root: Element, band: BandInfo, dtype: str, nodata: float | None, colour: str | None = None) -> Element:
    """Append a band of type `dtype` to the VRT `root`, so that `read_band_info` returns `band`."""
    element = SubElement(root, "VRTRasterBand", dataType=typename_fwd[dtype_rev[dtype]])
    properties = {"Description": band.name, "UnitType": band.unit, "Scale": band.scale, "Offset": band.offset}
    add_elements(element, properties | {"ColorInterp": colour, "NoDataValue": nodata})
    add_metadata(element, format_band_tags(band))
    return element


def add_elements(parent: Element, values: Mapping[str, object]) -> None:
    for tag, value in values.items():
        if value not in (None, ""):
            SubElement(parent, tag).text = str(value)


def add_metadata(parent: Element, tags: Mapping[str, object], domain: str = "") -> None:
    if tags:
        metadata = SubElement(parent, "Metadata", domain=domain)
        for key, value in tags.items():
            SubElement(metadata, "MDI", key=key).text = str(value)
