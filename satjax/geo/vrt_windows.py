"""Describes a window of a raster as a VRT that satjax reads exactly as that window. It copies no pixels."""

import math
import os
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import rasterio

from satjax.geo.band_info import BandInfo
from satjax.geo.dataset_paths import split_subdataset
from satjax.geo.header import GSD_TAG, NODATA_TAG, SOURCE_DIGEST_TAG, SOURCE_TAG, Header, compute_source_digest, reading
from satjax.geo.orientation import EXIF_ORIENTATION_TAG, UPRIGHT, get_stored_box
from satjax.geo.places import Box
from satjax.geo.raster import Raster
from satjax.geo.vrt_xml import add_band, add_elements, add_metadata


def create_image_vrt(raster: Raster, vrt_directory: Path) -> str:
    """Return the XML for `raster`, a part of a file, with the bands, nodata and GSD that it is read by.

    It keeps every stored band, so that the same band option fits it and whole files.
    """
    header, naming = raster.file.header, raster.naming
    data_bands = dict(zip(naming.indexes, raster.stored_bands, strict=True))
    bands = tuple(
        data_bands.get(index) or BandInfo("alpha" if index == naming.alpha else "-")
        for index in range(len(header.layout.bands))
    )
    # Without the tag, a window's own values cannot turn a data band into transparency.
    colours = tuple(
        "alpha" if index == naming.alpha else "undefined" if colour == "alpha" else colour
        for index, colour in enumerate(header.layout.colours)
    )
    declares_nodata = header.layout.declares_nodata or raster.given_nodata is not None
    layout = header.layout._replace(bands=bands, colours=colours, nodata=raster.nodata, declares_nodata=declares_nodata)
    return _create_vrt(header, header._replace(layout=layout, gsd=raster.gsd), _get_box(raster), vrt_directory)


def create_mask_vrt(mask_header: Header, image: Raster, vrt_directory: Path) -> str:
    """Return the XML for the part of a mask that labels `image`, where the two files agree pixel by pixel."""
    top, left, height, width = _get_box(image)
    if mask_header.layout.south_up != image.header.layout.south_up:  # They agree in their stored rows.
        top = mask_header.height - top - height
    return _create_vrt(mask_header, mask_header, (top, left, height, width), vrt_directory)


def format_relative_name(gdal_name: str, directory: Path) -> str:
    """Return `gdal_name`, a path or a subdataset's name, with its file relative to `directory`."""
    prefix, file, suffix = split_subdataset(gdal_name)
    relative_path = os.path.relpath(file, directory)
    return f"{prefix}{'' if relative_path.startswith('../') else './'}{relative_path}{suffix}"


def _get_box(raster: Raster) -> Box:
    return *raster.corner, raster.header.height, raster.header.width


def _create_vrt(source_header: Header, header: Header, box: Box, vrt_directory: Path) -> str:
    """`header` is `source_header` with the user's options applied."""
    layout = header.layout
    stored_box = get_stored_box(box, (header.height, header.width), layout.orientation)
    root = Element("VRTDataset", rasterXSize=str(stored_box[3]), rasterYSize=str(stored_box[2]))
    nodata_values = [None if value is None or math.isnan(value) else value for value in layout.nodata]
    tags = {
        SOURCE_TAG: format_relative_name(header.path, vrt_directory),
        SOURCE_DIGEST_TAG: compute_source_digest(source_header),
        GSD_TAG: header.gsd and " ".join(map(str, header.gsd)),
        NODATA_TAG: layout.declares_nodata and set(nodata_values) == {None} and "none",
        EXIF_ORIENTATION_TAG: layout.exif_orientation != UPRIGHT and layout.exif_orientation,
    }
    add_metadata(root, {key: value for key, value in tags.items() if value})
    sources = _list_band_sources(header)
    # GDAL takes a backslash for a separator when it resolves "..", and does not resolve a Zarr array's name at all.
    if "\\" not in str(vrt_directory) and not sources[0][0].startswith("ZARR:"):
        sources = [(format_relative_name(name, vrt_directory), band_number) for name, band_number in sources]
    with reading(header.path), rasterio.open(header.gdal_name) as dataset:
        _add_georeferencing(root, dataset, header, *stored_box[:2])
        for band_index, (band, colour) in enumerate(zip(layout.bands, layout.colours, strict=True)):
            element = add_band(root, band, layout.dtype, nodata_values[band_index], colour)
            if layout.is_half_float:  # Half floats hold only an approximation of the nodata value.
                add_metadata(element, {"NBITS": 16}, domain="IMAGE_STRUCTURE")
            if colour == "palette":
                color_table = SubElement(element, "ColorTable")
                for color in dataset.colormap(band_index + 1).values():
                    SubElement(color_table, "Entry", {f"c{index}": str(value) for index, value in enumerate(color, 1)})
            _add_source(element, *sources[band_index], stored_box)
    if layout.has_mask:
        mask_element = SubElement(SubElement(root, "MaskBand"), "VRTRasterBand", dataType="Byte")
        _add_source(mask_element, sources[0][0], "mask,1", stored_box)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode")


def _list_band_sources(header: Header) -> list[tuple[str, str]]:
    """Return the GDAL dataset and the band number behind each stored band."""
    if header.variables_vrt:
        names = ElementTree.fromstring(header.variables_vrt).iter("SourceFilename")
        return [(str(name.text), "1") for name in names]
    return [(header.path, str(index + 1)) for index in range(len(header.layout.bands))]


def _add_georeferencing(root: Element, dataset: Any, header: Header, top: int, left: int) -> None:
    """Add the CRS, transform, GCPs and RPCs of `dataset`, for a window at the stored row `top` and column `left`."""
    add_elements(root, {"SRS": (header.place and header.place.crs) or (dataset.crs and dataset.crs.to_wkt())})
    if not dataset.transform.is_identity:
        # A transform that does not locate the file would seem to locate the window if its origin moved.
        transform = dataset.transform @ rasterio.Affine.translation(left, top) if header.place else dataset.transform
        add_elements(root, {"GeoTransform": ", ".join(map(repr, transform.to_gdal()))})
    points, points_crs = dataset.gcps
    if points:
        point_list = SubElement(root, "GCPList", Projection=points_crs.to_wkt() if points_crs else "")
        for point in points:
            values = {"Pixel": point.col - left, "Line": point.row - top, "X": point.x, "Y": point.y, "Z": point.z or 0}
            SubElement(point_list, "GCP", {key: repr(value) for key, value in values.items()}, Id=point.id)
    if rpcs := dataset.rpcs:
        offsets = {"LINE_OFF": rpcs.line_off - top, "SAMP_OFF": rpcs.samp_off - left}
        add_metadata(root, rpcs.to_gdal() | offsets, domain="RPC")


def _add_source(band_element: Element, file_name: str, source_band: str, box: Box) -> None:
    top, left, height, width = map(str, box)
    source = SubElement(band_element, "SimpleSource")
    is_relative = not Path(split_subdataset(file_name)[1]).is_absolute()
    SubElement(source, "SourceFilename", relativeToVRT=str(int(is_relative))).text = file_name
    SubElement(source, "SourceBand").text = source_band
    SubElement(source, "SrcRect", xOff=left, yOff=top, xSize=width, ySize=height)
    SubElement(source, "DstRect", xOff="0", yOff="0", xSize=width, ySize=height)
