import numpy as np
import pytest
from scipy import ndimage

from dhbow.kernels.video.harris3d import HarrisState, find_corners, process_frames
from dhbow.kernels.video.smoothing import N_SHARED_OUTPUTS
from dhbow.kernels.video.stip_descriptors import describe_patches, quantize_flow
from tests.support import reference

THRESHOLD = 1e-9
N_HISTORY_FRAMES = 8
FLOW_FRAME_OFFSET = 3
BORDER_PIXELS = 5


@pytest.mark.parametrize(
    ("spatial_variance", "temporal_variance", "shape"), [(4, 2, (50, 41, 53)), (8, 4, (70, 48, 64))]
)
def test_corners_and_patches_match_the_reference(rng, spatial_variance, temporal_variance, shape):
    n_frames, height, width = shape
    volume = (0.5 + 4 * ndimage.gaussian_filter(rng.standard_normal(shape), 2)).astype(np.float32)
    flow_bins = rng.integers(0, 5, shape, np.uint8)
    flat_flow_bins = flow_bins.reshape(n_frames, -1)
    state = HarrisState.allocate(height, width, spatial_variance, temporal_variance, N_HISTORY_FRAMES)
    descriptors_by_center = {}
    n_processed = 0
    while n_processed < n_frames:
        images = volume.reshape(n_frames, -1)[n_processed:][: rng.integers(1, N_SHARED_OUTPUTS + 1)]
        start_frame, stop_frame = process_frames(state, images, n_processed)
        n_processed += len(images)
        for corner_frame_index in range(max(start_frame, N_HISTORY_FRAMES + 1), stop_frame):
            corners = find_corners(state, corner_frame_index, THRESHOLD)
            descriptors = describe_patches(state, flat_flow_bins, FLOW_FRAME_OFFSET, corner_frame_index, corners)
            for pixel_index, descriptor in zip(corners, descriptors, strict=True):
                y, x = divmod(pixel_index, width)
                descriptors_by_center[corner_frame_index, y, x] = descriptor

    responses, dx, dy = reference.compute_harris_response(volume, spatial_variance, temporal_variance)
    maxima = np.argwhere((responses == ndimage.maximum_filter(responses, 3)) & (responses > THRESHOLD))
    start = (N_HISTORY_FRAMES + 1, BORDER_PIXELS, BORDER_PIXELS)
    stop = (corner_frame_index + 1, height - BORDER_PIXELS, width - BORDER_PIXELS)
    is_inside = ((maxima >= start) & (maxima < stop)).all(axis=1)
    assert len(descriptors_by_center) >= 5
    assert list(descriptors_by_center) == list(map(tuple, maxima[is_inside]))

    orientations = np.rint(np.arctan2(dy, dx) / (np.pi / 4)).astype(int) % 4
    hof_bins = flow_bins[FLOW_FRAME_OFFSET:]
    radii = (4 * temporal_variance**0.5, 5 * spatial_variance**0.5, 5 * spatial_variance**0.5)
    for center, descriptor in descriptors_by_center.items():
        hog = reference.compute_patch_histograms(orientations, np.hypot(dx, dy), 4, center, radii)
        hof = reference.compute_patch_histograms(hof_bins, np.ones(hof_bins.shape), 5, center, radii)
        np.testing.assert_allclose(descriptor, [*hog, *hof], atol=5e-3)  # a gradient may be on a bin boundary


def test_quantize_flow_gives_the_quadrant():
    # The first pixel is slow, and the last one has singular equations.
    u = np.array([0.1, 1, -1, -1, 1, 0])
    v = np.array([0.1, 1, 1, -1, -1, 0])
    diagonal = np.array([1, 1, 1, 1, 1, 0])
    products = np.array([diagonal, diagonal, np.zeros(6), -u, -v], np.float32)
    bins = np.empty(6, np.uint8)
    quantize_flow(products, 0.5, bins)
    assert bins.tolist() == [0, 1, 2, 3, 4, 0]
