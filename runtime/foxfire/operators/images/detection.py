"""Operators that choose and pool a detector's boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.images.sampling import finite_boxes, roi_pool_shape
from foxfire.operators.kit.arrays import check_choice, full, in_float32, invalid_value, scalar
from foxfire.operators.kit.checks import check_range, check_rank, check_shape
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.kit.windows import per_axis
from foxfire.operators.record import operator

_BOXES_AT_ONCE = 128


def _overlaps(a: Array, b: Array, threshold: float) -> Array:
    """Which pairs of boxes, given as rows of low y, low x, high y and high x, overlap by more than the threshold."""
    a = a[..., None]
    sides = np.maximum(np.minimum(a[2:], b[2:, None]) - np.maximum(a[:2], b[:2, None]), 0)
    shared = sides[0] * sides[1]
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared) > threshold


def _suppress(corners: Array, candidates: Array, most: int, threshold: float) -> Array:
    """The greedy choice among candidates that are in order of score, made a block at a time."""
    kept = candidates[:0]
    for start in range(0, len(candidates), _BOXES_AT_ONCE):
        block = candidates[start : start + _BOXES_AT_ONCE]
        block = block[~_overlaps(corners[:, kept], corners[:, block], threshold).any(0)]
        beats = np.triu(_overlaps(corners[:, block], corners[:, block], threshold), 1)
        # Each round settles at least one more box, and the greedy choice is the only fixed point.
        alive: Any = np.ones(len(block), bool)
        while not np.array_equal(alive, survivors := ~beats[alive].any(0)):
            alive = survivors
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= most:
            break
    return kept[:most]


def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    check_choice("center_point_box", center_point_box, (0, 1))
    check_shape("boxes", boxes, None, None, 4)
    check_shape("scores", scores, len(boxes), None, boxes.shape[1])
    most = 0 if max_boxes is None else scalar(max_boxes, "max_output_boxes_per_class")
    threshold = 0 if iou_threshold is None else scalar(iou_threshold, "iou_threshold")
    if not 0 <= threshold <= 1:
        raise invalid_value(f"iou_threshold must be from 0 to 1, got {threshold}")
    first, second = np.split(boxes.swapaxes(1, 2), 2, 1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], 1)
    eligible = np.full(scores.shape, most > 0)
    if score_threshold is not None:
        eligible &= scores > scalar(score_threshold, "score_threshold")
    selected = [np.empty((0, 3), np.int64)]
    for image, label in np.argwhere(eligible.any(2)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        selected.append(
            np.stack(np.broadcast_arrays(image, label, _suppress(corners[image], ranked, most, threshold)), 1)
        )
    return np.concatenate(selected)


def _non_max_suppression_shape(site: ShapeSite) -> None:
    if all(len(site.info(index).shape or ()) == 3 for index in range(2)):
        site.expect(0, site.shape(1)[0], site.shape(1)[2], 4)
    site.output([None, 3])


operator("NonMaxSuppression", kernels={10: non_max_suppression}, shape=_non_max_suppression_shape)


def _bins(low: Array, high: Array, count: int, size: int) -> tuple[Array, Array]:
    """Where the bins [region, bin] of one axis start and stop."""
    edges = np.arange(count + 1, dtype=np.float32) * (np.maximum(high - low + 1, 1).astype(np.float32) / count)[:, None]
    start, stop = np.floor(edges[:, :-1]) + low[:, None], np.ceil(edges[:, 1:]) + low[:, None]
    return np.clip(start, 0, size).astype(np.int64), np.clip(stop, 0, size).astype(np.int64)


@in_float32
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    check_rank("X", x, 4)
    check_shape("rois", rois, None, 5)
    height, width = per_axis("pooled_shape", pooled_shape, 2, 1)
    images = check_range("batch index", finite_boxes(rois)[:, 0], len(x)).astype(np.int64)
    y = full((len(rois), height, width, x.shape[1]), -np.inf, x.dtype)
    scaled = finite_boxes(rois[:, 1:] * spatial_scale)
    left, top, right, bottom = np.trunc(scaled + np.copysign(0.5, scaled)).T
    (tops, bottoms), (lefts, rights) = _bins(top, bottom, height, x.shape[2]), _bins(left, right, width, x.shape[3])
    # As in pooling, each step takes one cell of every bin. A small bin repeats its last cell.
    for down, across in np.ndindex((bottoms - tops).max(initial=0), (rights - lefts).max(initial=0)):
        rows, columns = np.minimum(tops + down, bottoms - 1), np.minimum(lefts + across, rights - 1)
        np.maximum(y, x[images[:, None, None], :, rows[:, :, None], columns[:, None, :]], out=y)
    y[(bottoms <= tops)[:, :, None] | (rights <= lefts)[:, None, :]] = 0
    return np.moveaxis(y, -1, 1)


operator("MaxRoiPool", kernels={1: max_roi_pool}, shape=roi_pool_shape)
