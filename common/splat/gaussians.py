"""A set of flat 3D Gaussians, its packed (N, 14) layout, and its file formats."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from splatlabel.common.kernels.elementwise import TensorOrScalar, elementwise

# The columns of the packed parameter tensor: offsets for kernels, and slices for tensors.
MEAN_OFFSET = 0
QUATERNION_OFFSET = 3
LOG_SCALE_OFFSET = 7
OPACITY_LOGIT_OFFSET = 10
COLOUR_OFFSET = 11
PARAMETER_COUNT = 14
LOG_SCALE_X, LOG_SCALE_Y, LOG_THICKNESS = range(LOG_SCALE_OFFSET, OPACITY_LOGIT_OFFSET)

MEAN = slice(MEAN_OFFSET, QUATERNION_OFFSET)
QUATERNION = slice(QUATERNION_OFFSET, LOG_SCALE_OFFSET)
LOG_SCALE = slice(LOG_SCALE_OFFSET, OPACITY_LOGIT_OFFSET)
LOG_TANGENT_SCALE = slice(LOG_SCALE_X, LOG_THICKNESS)
OPACITY_LOGIT = slice(OPACITY_LOGIT_OFFSET, COLOUR_OFFSET)
COLOUR = slice(COLOUR_OFFSET, PARAMETER_COUNT)
_FIELD_SLICES = (MEAN, QUATERNION, LOG_SCALE, OPACITY_LOGIT, COLOUR)

_SH_DC = 0.28209479177387814
_PLY_FIELDS = "x y z nx ny nz f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3"


@dataclass(frozen=True, eq=False)
class Splat:
    means: Tensor
    """(N, 3) metres in the world frame."""
    quaternions: Tensor
    """(N, 4) wxyz, of any length. The third axis is the normal; it points to the observed side."""
    log_scales: Tensor
    """(N, 3). Natural logarithms of the standard deviations in metres. The third, the thickness, is the smallest."""
    opacity_logits: Tensor
    """(N, 1)."""
    colours: Tensor
    """(N, 3) RGB in 0..1."""

    def __len__(self) -> int:
        return len(self.means)

    def __getitem__(self, rows: Tensor) -> "Splat":
        return Splat(*(field.index_select(0, rows) for field in vars(self).values()))

    def to_packed(self) -> Tensor:
        """Return the (N, `PARAMETER_COUNT`) tensor with one row per Gaussian."""
        return torch.cat([self.means, self.quaternions, self.log_scales, self.opacity_logits, self.colours], dim=1)

    @staticmethod
    def from_packed(rows: Tensor) -> "Splat":
        # Each field becomes contiguous along N, which is several times faster for elementwise work on a CPU.
        fields = rows.T.contiguous().split([columns.stop - columns.start for columns in _FIELD_SLICES])
        return Splat(*(field.T for field in fields))

    def save(self, path: Path, *, support: Tensor) -> None:
        """Write lossless safetensors. `support`, shape (N,), is each Gaussian's weighted view count."""
        tensors = {name: field.cpu().contiguous() for name, field in {**vars(self), "support": support}.items()}
        path.write_bytes(save(tensors, metadata={"format_version": "1"}))

    @staticmethod
    def load(path: Path, device: str) -> tuple["Splat", Tensor]:
        """Return the splat and its support, on `device`."""
        return Splat.parse(path.read_bytes(), device)

    @staticmethod
    def parse(content: bytes, device: str) -> tuple["Splat", Tensor]:
        tensors = {name: tensor.to(device) for name, tensor in load(content).items()}
        support = tensors.pop("support")
        return Splat(**tensors), support

    def save_ply(self, path: Path) -> None:
        """Write the PLY layout of the original 3D Gaussian Splatting, with spherical harmonics of degree 0."""
        unit_quaternions = torch.nn.functional.normalize(self.quaternions, dim=1)
        harmonics = (self.colours - 0.5) / _SH_DC
        vertices = torch.cat(
            [
                self.means,
                compute_gaussian_normals(unit_quaternions),
                harmonics,
                self.opacity_logits,
                self.log_scales,
                unit_quaternions,
            ],
            dim=1,
        )
        properties = "".join(f"property float {name}\n" for name in _PLY_FIELDS.split())
        header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(self)}\n{properties}end_header\n"
        path.write_bytes(header.encode() + vertices.cpu().numpy().astype("<f4").tobytes())


def compute_gaussian_normals(quaternions: Tensor) -> Tensor:
    """Return (N, 3) unit normals from (N, 4) wxyz `quaternions` of any length."""
    return torch.stack(quaternion_to_normal(*quaternions.T.unbind())).T


@elementwise
def quaternion_to_normal(
    w: TensorOrScalar, x: TensorOrScalar, y: TensorOrScalar, z: TensorOrScalar
) -> tuple[TensorOrScalar, TensorOrScalar, TensorOrScalar]:
    """Return the rotated z axis. The quaternion need not be normalised."""
    axial_norm = w * w + z * z
    transverse_norm = x * x + y * y
    scale = 2 / (axial_norm + transverse_norm)
    return (x * z + w * y) * scale, (y * z - w * x) * scale, (axial_norm - transverse_norm) / 2 * scale
