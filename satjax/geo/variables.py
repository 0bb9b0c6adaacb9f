"""Presents the variables of a NetCDF, HDF5 or Zarr container as the bands of one raster."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio

from satjax.errors import UserError
from satjax.geo.band_info import read_band_info
from satjax.geo.vrt_xml import add_band, add_elements
from satjax.messages import some


def create_variables_vrt(container: Any) -> str:
    """Returns the XML of a VRT with a band for each 2-D variable of the open rasterio dataset `container`."""
    names = [name for key, name in container.tags(ns="SUBDATASETS").items() if key.endswith("_NAME")]
    with contextlib.ExitStack() as stack:
        opened = {name: stack.enter_context(rasterio.open(name)) for name in names}
        coordinate_names = _list_coordinate_names(opened.values())
        variables = {
            name: variable
            for name, variable in opened.items()
            if min(variable.shape) > 2 and _get_variable_name(name) not in coordinate_names  # Not axes or their bounds.
        }
        grids = {(variable.shape, variable.transform) for variable in variables.values()}
        if len(grids) != 1 or any(variable.count != 1 for variable in variables.values()):
            raise UserError(
                f"{container.name} has no bands, and its variables are not 2-D arrays on one grid. "
                + (f"Give one of them as the path: {some(list(variables))}." if variables else "Remove it.")
            )
        first = next(iter(variables.values()))
        dtype = np.result_type(*(variable.dtypes[0] for variable in variables.values()))
        root = ElementTree.Element("VRTDataset", rasterXSize=str(first.width), rasterYSize=str(first.height))
        add_elements(root, {"SRS": first.crs and first.crs.to_wkt()})
        if not first.transform.is_identity:
            add_elements(root, {"GeoTransform": ",".join(map(repr, first.transform.to_gdal()))})
        for name, variable in variables.items():
            _add_variable(root, name, variable, dtype.name)
    return ElementTree.tostring(root, "unicode")


def _get_variable_name(subdataset: str) -> str:
    return re.split("[:/]", subdataset)[-1]


def _list_coordinate_names(variables: Iterable[Any]) -> set[str]:
    """Returns the variables that CF attributes name as coordinates, such as 2-D latitudes and longitudes."""
    tags = (item for variable in variables for item in (variable.tags() | variable.tags(1)).items())
    return {name for key, value in tags if key.rpartition("#")[2] == "coordinates" for name in value.split()}


def _add_variable(root: ElementTree.Element, name: str, variable: Any, dtype: str) -> None:
    (band,) = read_band_info(variable)
    if variable.dtypes[0] != dtype:
        band = dataclasses.replace(band, value_type=band.value_type or variable.dtypes[0])
    element = add_band(root, dataclasses.replace(band, name=_get_variable_name(name)), dtype, variable.nodata)
    add_elements(ElementTree.SubElement(element, "SimpleSource"), {"SourceFilename": name, "SourceBand": 1})
