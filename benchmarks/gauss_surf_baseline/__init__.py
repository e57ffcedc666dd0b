"""The gauss-surf baseline: a reimplementation of Rerun's `gauss-surf` package. It follows the code, not the blog post.

Differences from `gauss-surf` in the inputs:
- Frames, poses and the ultrawide's rectification come from `select`. The ultrawide poses of `gauss-surf` are stale.
- Per-frame depth and normals come from the job's preset. Without normals the prior term is disabled.
- Wide targets are resized from the size that the stages stored, not from 1920x1440, and colour is rounded to 8 bits.
- `scale` multiplies every training resolution, and that of the ultrawide's ray cast. The mesh does not depend on it.
- The TSDF is Open3D's voxel block grid, which measures distance along z; `gauss-surf` measures it along the ray.
- A ray that hits a back face of the mesh gives no ultrawide depth.
- No scan is rejected for its length or its orientation.

Differences in the arithmetic:
- The CPU blends colour and planes in one pass. The absolute gradients are still exact, and of the colour term alone.
- On the CPU, the Adam steps in which a Gaussian's colour has no gradient are applied lazily, in closed form. This
  equals dense Adam except in how epsilon (1e-15) enters those steps.
- SSIM is averaged over the windows that lie entirely inside the image.
- The random number generators differ, and CUDA uses this project's version of gsplat.
"""

from benchmarks.gauss_surf_baseline.fit import fit_baseline
from benchmarks.gauss_surf_baseline.splat import BaselineSplat

__all__ = ["BaselineSplat", "fit_baseline"]
