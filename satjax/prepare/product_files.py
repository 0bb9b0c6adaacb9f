"""Tells from their paths which band of which product files hold."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

from satjax.geo.bands import band_in_name

# The bands of Sentinel-2, Landsat and HLS products that are neither spectral nor radar.
ANCILLARY_BANDS = ("scl", "aot", "wvp", "qa60", "qa_pixel", "qa_radsat", "qa_aerosol", "fmask")


def get_product_band(path: str) -> str | None:
    """Returns the band that the file's name contains, such as b8a, vv or scl."""
    name = path.rpartition("/")[2]
    if name.startswith("MSK_"):  # Sentinel-2's quality masks are named after the band that they describe.
        return None
    match = re.search(_create_word_pattern("|".join(ANCILLARY_BANDS)), name.lower())
    return band_in_name(path) or (match and match[0])


def pair_products(
    paths: Sequence[str], leader_paths: Sequence[str], overlaps: Mapping[int, Sequence[int]], is_same_input: bool
) -> dict[int, list[int]]:
    """Returns those of `overlaps`, the indices in `leader_paths` for each index in `paths`, that are of one product.

    A file that is no closer to one product than to the others, such as a terrain model, belongs to all of them.
    """
    keys, leader_keys = ([_get_product_key(path) for path in group] for group in (paths, leader_paths))
    paired_keys = set(keys) & set(leader_keys)
    pairs = {}
    for index, leader_indices in overlaps.items():
        key = keys[index]
        similarities = {
            leader_index: _compute_similarity(key, leader_keys[leader_index], is_same_input)
            for leader_index in leader_indices
            if key == leader_keys[leader_index] or paired_keys.isdisjoint((key, leader_keys[leader_index]))
        }
        max_similarity = max(similarities.values(), default=None)
        pairs[index] = [leader_index for leader_index, value in similarities.items() if value == max_similarity]
    return pairs


def _get_product_key(path: str) -> tuple[str, ...]:
    """Returns the words of `path` without those that differ between the files of one product."""
    stem = re.sub(r"\.\w+$", "", path).lower()
    if band := get_product_band(path):
        stem = re.sub(_create_word_pattern(rf"(s[rt]_)?{band}|r?[126]0m"), "", stem)
    return tuple(re.findall(r"[^\W_]+", stem))


def _compute_similarity(key: tuple[str, ...], other_key: tuple[str, ...], is_same_input: bool) -> tuple[int, int]:
    """Returns the length of the common prefix and, within one input, the number of common words."""
    common_prefix = itertools.takewhile(lambda words: words[0] == words[1], zip(key, other_key, strict=False))
    common_words = collections.Counter(key) & collections.Counter(other_key)
    return len(list(common_prefix)), common_words.total() if is_same_input else 0


def _create_word_pattern(pattern: str) -> str:
    return rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])"
