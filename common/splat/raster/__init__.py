"""One rasteriser interface with two back ends: gsplat on CUDA, and Numba kernels on the CPU."""

from torch import Tensor

from splatlabel.common.geometry.camera import Pinhole


def rasterise(
    means: Tensor, quaternions: Tensor, scales: Tensor, opacities: Tensor, features: Tensor, pinhole: Pinhole
) -> Tensor:
    """Alpha-composite the features of 3D Gaussians front to back, differentiably in every tensor.

    Args:
        means: (N, 3) metres in the camera frame.
        quaternions: (N, 4) wxyz in the camera frame, of any length.
        scales: (N, 3) standard deviations in metres.
        opacities: (N,) in 0..1.
        features: (N, C). A channel of ones gives the alpha.

    Returns:
        (C, H, W) sums of the features times their blend weights.
    """
    if means.is_cuda:
        from splatlabel.common.splat.raster import cuda

        return cuda.rasterise(means, quaternions, scales, opacities, features, pinhole)
    from splatlabel.common.splat.raster import cpu

    return cpu.rasterise(means, quaternions, scales, opacities, features, pinhole)
