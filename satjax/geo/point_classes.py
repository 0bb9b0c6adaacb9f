"""How each ASPRS point class contributes to an nDSM."""

from collections.abc import Sequence

import numpy as np

from satjax.geo.clouds import READ_ERRORS, Cloud
from satjax.messages import progress

GROUND, WATER, OBJECT, UNCLASSIFIED, OVERLAP, DROPPED = range(6)  # The terrain is all kinds up to WATER.
KIND_BY_CLASS = np.full(256, OBJECT, np.uint8)
KIND_BY_CLASS[[2, 8, 20, 21]] = GROUND  # Ground, its key points, ignored ground beside breaklines, and snow.
KIND_BY_CLASS[9] = WATER
KIND_BY_CLASS[[0, 1]] = UNCLASSIFIED
KIND_BY_CLASS[12] = OVERLAP  # Before LAS 1.4, class 12 replaced the class of overlap points.
KIND_BY_CLASS[[7, 18, 22, 65, 66]] = DROPPED  # Noise, temporal exclusion, and IGN's artefacts and virtual points.
_LOW_VEGETATION, _HIGH_VEGETATION, _BUILDING = 3, 5, 6
_MAX_RESIDUAL_FRACTION = 0.1


def select_object_kinds(clouds: Sequence[Cloud], unclassified: str) -> tuple[int, ...]:
    """Returns the kinds of points that give heights in the survey `clouds`. `unclassified` is auto, keep or drop.

    Unclassified points hold whatever has no class, so auto drops them only if they are few in every file and both
    trees and buildings have a class. A class that the sample misses therefore drops nothing.
    """
    all_kinds = OBJECT, UNCLASSIFIED, OVERLAP
    if unclassified != "auto":
        return all_kinds if unclassified == "keep" else (OBJECT,)
    survey_counts = np.zeros(256, int)
    for cloud in progress(clouds, desc="Sampling point classes", unit=" files", delay=2):
        try:
            class_counts = cloud.sample_class_counts()
        except READ_ERRORS:
            continue  # Decoding reports the file.
        if class_counts[:2].sum() > _MAX_RESIDUAL_FRACTION * class_counts.sum() and class_counts[2:].any():
            return all_kinds
        survey_counts += class_counts
    if survey_counts[_HIGH_VEGETATION] and survey_counts[_BUILDING]:
        return (OBJECT,)
    # Overlap points repeat those of another flight line, and were left out when objects and noise were classified.
    return (OBJECT, UNCLASSIFIED) if survey_counts[_LOW_VEGETATION : _BUILDING + 1].any() else all_kinds
