"""The layout of the feature channels that the rasteriser blends.

The fit renders the first `FIT_CHANNEL_COUNT` channels, and the labels all of them.
"""

NORMAL_X, NORMAL_Y, NORMAL_Z = 0, 1, 2
"""The unit normal in the camera frame, pointing away from the camera."""
PLANE_DISTANCE = 3
"""The plane's offset along the normal, in metres."""
ALPHA = 4
RED, GREEN, BLUE = 5, 6, 7
FIT_CHANNEL_COUNT = 8

FRONT_FACING = 8
UNCERTAINTY = 9
DEPTH_MOMENTS_OFFSET = 10
"""The first of the seven channels from `depth_layers.compute_depth_moments`."""
