"""Gives each scene of a stack its grid, and puts the imagery and heights on it."""

import dataclasses
from collections.abc import Sequence

import shapely

from satjax.errors import UserError
from satjax.geo.clouds import Cloud
from satjax.geo.lidar import Lidar
from satjax.geo.places import differ
from satjax.geo.point_classes import UNCLASSIFIED, select_object_kinds
from satjax.geo.vertical_crs import check_convertible, get_horizontal_crs
from satjax.prepare.elevation_models import ElevationModels
from satjax.prepare.grid import Grid, at_resolution, create_raster_grid, place_for_points
from satjax.prepare.inputs import Imagery, get_crs
from satjax.prepare.scenes import SceneInputs, check_one_date
from satjax.prepare.stacking import Scene

_MIN_REPROJECTED_COVERAGE = 0.01
_DATUM_REMEDY = "If a file declares the wrong datum, give the right one, as in --lidar-crs EPSG:2154+5720."


@dataclasses.dataclass(frozen=True)
class SceneBuilder:
    """A scene's inputs are `image_count` images, followed by the DSM and the DTM if there are any."""

    image_count: int
    leader_index: int  # The input that sets the grid.
    clouds: Sequence[Cloud]
    default_crs: str
    resolution: float | None
    dsm_offset: float | None
    unclassified: str

    def create_scenes(self, scene_inputs: Sequence[SceneInputs], skipped: dict[str, str]) -> list[Scene]:
        """Adds to `skipped` the scenes that some input does not overlap, and the clouds that no scene needs."""
        scenes, clouds_by_scene, errors = [], [], []
        for name, inputs in scene_inputs:
            grid = self._create_grid(inputs)
            clouds = Lidar(self.clouds, grid.place, grid.gsd).list_needed_clouds(grid[1:]) if self.clouds else []
            scene = self._create_scene(name, inputs, grid, clouds)
            if isinstance(scene, str):
                leader_path = inputs[self.leader_index].rasters[0].header.path
                errors.append(f"{scene} does not overlap {leader_path}.")
                skipped[leader_path] = f"{scene} does not overlap its scene."
            else:
                scenes.append(scene)
                clouds_by_scene.append(clouds)
        if not scenes:
            raise UserError(f"{errors[0]} If a CRS is wrong, give --lidar-crs or --image-crs.")
        if not self.clouds:
            return scenes
        needed_paths = {cloud.path for clouds in clouds_by_scene for cloud in clouds}
        skipped |= {
            cloud.path: "It lies outside the images." for cloud in self.clouds if cloud.path not in needed_paths
        }
        needed_clouds = [cloud for cloud in self.clouds if cloud.path in needed_paths]
        object_kinds = select_object_kinds(needed_clouds, self.unclassified)
        fallback_kinds = (UNCLASSIFIED,) if self.unclassified == "auto" and UNCLASSIFIED not in object_kinds else ()
        kinds = object_kinds, fallback_kinds
        return [
            dataclasses.replace(scene, surface=Lidar(_unify_datums(clouds), scene.grid.place, scene.grid.gsd, *kinds))
            for scene, clouds in zip(scenes, clouds_by_scene, strict=True)
        ]

    def _create_grid(self, inputs: list[Imagery]) -> Grid:
        """Returns the grid of the leading rasters, or without any rasters one that holds the points."""
        if not inputs:
            place = place_for_points(self.clouds, self.resolution or 1)
            return Grid.around(place, Lidar(self.clouds, place, self.resolution or 1).boxes)
        leader = inputs[self.leader_index]
        first_header = leader.rasters[0].header
        assert first_header.place
        place = first_header.place._replace(crs=get_horizontal_crs(first_header.place.crs or self.default_crs))
        place = at_resolution(place, self.resolution) if self.resolution else place
        grid, coverage = create_raster_grid(place, leader.rasters)
        for raster in leader.rasters if coverage < _MIN_REPROJECTED_COVERAGE else ():
            if differ(get_horizontal_crs(get_crs(raster)), place.crs):
                raise UserError(
                    f"{first_header.path} and {raster.header.path} lie far apart in different CRSs, so one grid would "
                    "distort them. Give --out a directory, where each scene keeps its own grid."
                )
        return grid

    def _create_scene(self, name: str, inputs: list[Imagery], grid: Grid, clouds: list[Cloud]) -> Scene | str:
        """Returns the scene without its LiDAR heights, or else the path of an input that does not overlap `grid`."""
        for imagery in inputs:
            if imagery.is_product_band or inputs[self.leader_index].is_product_band:
                check_one_date(imagery)
            if not imagery.rasters:
                return f"Band {imagery.bands[0].name} of {imagery.path}"
        extent = shapely.box(0, 0, grid.width, grid.height)
        images, models = inputs[: self.image_count], inputs[self.image_count :]
        warped_images = [imagery.warp_to_grid(grid) for imagery in images]
        outlines = [(imagery.path, warped.outlines) for imagery, warped in zip(images, warped_images, strict=True)]
        surface = None
        if models:
            surface = ElevationModels(models[0], models[1], grid, self.dsm_offset)
            outlines.append((models[0].path, surface.boxes))
        if self.clouds and not clouds:
            return self.clouds[0].path
        for path, polygons in outlines:
            if not shapely.intersects(polygons, extent).any():
                return path
        if surface:
            surface.check_offsets()
        return Scene(name, grid, warped_images, surface)


def _unify_datums(clouds: list[Cloud]) -> list[Cloud]:
    """Returns `clouds` with their heights converted to the first declared vertical datum."""
    reference = next((cloud for cloud in clouds if cloud.vertical_crs), clouds[0])
    for cloud in clouds:
        source, target = (cloud.path, cloud.vertical_crs), (reference.path, reference.vertical_crs)
        check_convertible(cloud.crs, (cloud.bounds[0], cloud.bounds[1]), source, target, _DATUM_REMEDY)
    return [dataclasses.replace(cloud, target_vertical_crs=reference.vertical_crs) for cloud in clouds]
