"""Checks of the installation: packages, GPU and gsplat."""

import ctypes
import shutil
from collections.abc import Iterator, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from splatlabel.common.device import choose_device
from splatlabel.config.stages import STAGES
from splatlabel.doctor.results import CheckResult, DoctorOptions

_NATIVE_MODULES = ("cv2", "pyarrow", "av", "rerun", "OpenEXR", "numba", "torch", "open3d")


def check_packages(_: DoctorOptions) -> Iterator[CheckResult]:
    results = [*_check_requirements(), *filter(None, map(_check_import, _NATIVE_MODULES))]
    yield from results or [CheckResult("ok", "every extra is installed, and the native libraries load")]


def _check_requirements() -> Iterator[CheckResult]:
    """Yield a result for each required package that is missing or has an unsupported version."""
    requirements = [Requirement(line) for line in metadata.requires("splatlabel") or ()]
    specifiers = {requirement.name: requirement.specifier for requirement in requirements}
    for package, specifier in specifiers.items():
        try:
            installed_version = metadata.version(package)
        except metadata.PackageNotFoundError:
            if extras := _find_dependent_extras(package, requirements):
                remedy = "install splatlabel with those extras, or with `all`"
                yield CheckResult("absent", f"{package} is missing, for {', '.join(extras)}; {remedy}")
            continue
        if not specifier.contains(installed_version, prereleases=True):
            yield CheckResult("warning", f"{package} has version {installed_version}; install '{package}{specifier}'")


def _find_dependent_extras(package: str, requirements: Sequence[Requirement]) -> list[str]:
    markers = [requirement.marker for requirement in requirements if requirement.name == package]
    return [
        extra
        for extra in (*STAGES, "submit")
        if any(marker is None or marker.evaluate({"extra": extra}) for marker in markers)
    ]


def _check_import(module: str) -> CheckResult | None:
    """Return a failure if `module` is installed but cannot be imported."""
    try:
        if find_spec(module):
            import_module(module)
    except (ImportError, OSError) as error:
        remedy = (
            "install any missing system library, as scripts/install-system-packages does on Debian and Ubuntu, "
            "or else reinstall the package"
        )
        return CheckResult("FAILED", f"{module} does not load ({error}); {remedy}")
    return None


def check_gpu(_: DoctorOptions) -> Iterator[CheckResult]:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        remedy = "to use a GPU, install its driver, and start a container with --gpus all"
        yield CheckResult("absent", f"no NVIDIA driver, so every stage runs on the CPU; {remedy}")
        return
    import torch

    if torch.version.cuda is None:
        yield CheckResult("warning", f"PyTorch {torch.__version__} is a CPU build; install a CUDA build")
    elif not torch.cuda.is_available():
        remedy = f"check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows a driver for CUDA {torch.version.cuda}"
        yield CheckResult("warning", f"PyTorch detects no GPU; {remedy}")
    else:
        yield _check_gpu_computation()


def _check_gpu_computation() -> CheckResult:
    import torch

    try:
        torch.ones(8, device="cuda").sum().item()
        device_name = torch.cuda.get_device_name()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
    except RuntimeError as error:
        remedy = "free its memory, install a PyTorch build that supports it, or use --device cpu"
        return CheckResult("FAILED", f"PyTorch cannot compute on the GPU ({error!s:.200}); {remedy}")
    memory = f"{free_bytes / 1e9:.0f} of {total_bytes / 1e9:.0f} GB free"
    return CheckResult("ok", f"{device_name} with {memory}, CUDA {torch.version.cuda}")


def check_gsplat(options: DoctorOptions) -> Iterator[CheckResult]:
    if choose_device("auto") == "cpu":
        yield CheckResult("absent", "not used without a GPU, because the CPU has a separate rasteriser; see `gpu`")
        return
    from splatlabel.common.splat.raster.cuda import require_kernels

    if options.prepare or _is_gsplat_compiled() or not _has_cuda_toolkit():
        # In the last two cases nothing is compiled: the call returns quickly, or raises an error with the remedy.
        require_kernels()
        yield CheckResult("ok", "its kernels are compiled, and render on this GPU")
    else:
        yield CheckResult("ok", "nvcc will compile it on first use, which takes minutes; --prepare does that now")


def _is_gsplat_compiled() -> bool:
    from torch.utils import cpp_extension

    build_directory = Path(cpp_extension._get_build_directory("gsplat_cuda", verbose=False))
    return find_spec("gsplat.csrc") is not None or (build_directory / "gsplat_cuda.so").exists()


def _has_cuda_toolkit() -> bool:
    from torch.utils.cpp_extension import CUDA_HOME

    return bool(shutil.which("nvcc") or (CUDA_HOME and shutil.which(f"{CUDA_HOME}/bin/nvcc")))
