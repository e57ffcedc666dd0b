"""A reference rasteriser in torch: every Gaussian against every pixel, with gradients from autograd."""

import torch

from splatlabel.common.geometry.camera import Pinhole

PINHOLE = Pinhole(60.0, 64.0, 33.2, 21.7, 70, 45)


def compute_rotation_matrices(quaternions):
    unit = torch.nn.functional.normalize(quaternions, dim=-1)
    w = unit[:, :1, None]
    axis = unit[:, None, 1:].expand(-1, 3, -1)
    basis = torch.eye(3).to(unit).expand_as(axis)
    double_cross = 2 * torch.linalg.cross(axis, basis)
    return (basis + w * double_cross + torch.linalg.cross(axis, double_cross)).mT


def rasterise(means, quaternions, scales, opacities, features, pinhole):
    order = torch.argsort(means[:, 2], stable=True)
    order = order[means[order, 2] >= 0.01]
    means, quaternions, scales, opacities, features = (
        tensor[order] for tensor in (means, quaternions, scales, opacities, features)
    )
    pairs = [(pinhole.fx, pinhole.fy), (pinhole.cx, pinhole.cy), pinhole.size]
    focal, centre, size = (means.new_tensor(pair) for pair in pairs)
    rays = means[:, :2] / means[:, 2:]
    clamped = rays.clamp((-centre - 0.5 - 0.15 * size) / focal, (1.15 * size - centre - 0.5) / focal)
    identity = torch.eye(2).to(means)
    jacobian = (
        torch.cat([identity.expand(len(means), 2, 2), -clamped[..., None]], 2) * (focal / means[:, 2:])[..., None]
    )
    axes = jacobian @ compute_rotation_matrices(quaternions) * scales[:, None]
    conics = torch.linalg.inv(axes @ axes.mT + 0.3 * identity)
    pixels = torch.cartesian_prod(torch.arange(pinhole.height), torch.arange(pinhole.width)).flip(1).to(means)
    offsets = pixels - (rays * focal + centre)[:, None]
    alpha = (opacities[:, None] * torch.exp(-0.5 * (offsets @ conics * offsets).sum(-1))).clamp(max=0.999)
    alpha = alpha * (alpha >= 1 / 255)
    transmittance = torch.cumprod(1 - alpha, 0)
    weights = alpha * transmittance / (1 - alpha) * (transmittance > 1e-4)
    return (features.T @ weights).unflatten(1, (pinhole.height, pinhole.width))


def create_random_gaussians(seed, gaussian_count=150, channel_count=8):
    """Return rasteriser inputs: flat and round, faint and opaque, inside and outside the frustum."""
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(low, high, *shape):
        return torch.rand(gaussian_count, *shape, generator=generator) * (high - low) + low

    means = torch.stack([sample_uniform(-1.6, 1.6), sample_uniform(-1.2, 1.2), sample_uniform(0.8, 3.0)], 1)
    means[::25, 2] *= -1
    scales = sample_uniform(-4.0, -0.9, 3).exp()
    scales[::2, 2] = 1e-4
    return [
        means,
        sample_uniform(-1, 1, 4),
        scales,
        sample_uniform(-0.1, 1.5).clamp(0.001, 1),
        sample_uniform(-1, 1, channel_count),
    ]


def compute_image_and_gradients(function, tensors, pinhole=PINHOLE):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    image = function(*leaves, pinhole)
    weights = torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    (image * weights.to(image)).sum().backward()
    return [tensor.detach().cpu().double() for tensor in (image, *(leaf.grad for leaf in leaves))]


def assert_results_close(actual, expected, tolerance):
    names = ["image", "means", "quaternions", "scales", "opacities", "features"]
    for name, actual_tensor, expected_tensor in zip(names, actual, expected, strict=False):
        assert expected_tensor.norm() > 0, name
        assert (actual_tensor - expected_tensor).norm() <= tolerance * expected_tensor.norm(), name
