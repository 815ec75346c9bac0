"""The heights that an elevation raster stores for a cell without data, and that remain in its export as points."""

import numpy as np

from pointnet_tf.io.cloud import MAX_COORDINATE, Cloud

NODATA_HEIGHTS = (-9999, -32767, -32768, -99999, -999999)


def mark_nodata_heights(cloud: Cloud) -> Cloud:
    """Return `cloud` with the points at one of `NODATA_HEIGHTS` marked invalid, if all others are far above them."""
    heights = cloud.xyz[:, 2]
    lowest_height = np.min(heights, where=heights > -MAX_COORDINATE, initial=np.inf)
    if lowest_height not in NODATA_HEIGHTS or cloud.faces is not None:
        return cloud
    other_heights = heights[heights > lowest_height]
    if not other_heights.size or other_heights.min() < lowest_height / 2:
        return cloud
    is_nodata = heights == lowest_height
    return cloud.replace(is_invalid=is_nodata if cloud.is_invalid is None else is_nodata | cloud.is_invalid)
