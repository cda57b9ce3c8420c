"""The few operations that model code calls: in plain torch, for the CPU in Numba, and for CUDA in Triton."""

import torch

from ray_omni.kernels.reference import Kernels


def load_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The fastest set that the device has. Each is imported here, since that compiles or loads it."""
    if device.type == "cpu":
        from ray_omni.kernels.cpu import CpuKernels

        return CpuKernels()
    kernels = Kernels(device, dtype)
    if device.type == "cuda":
        try:
            from ray_omni.kernels.cuda import CudaKernels
        except ImportError as error:
            kernels.report_fallback("kernels", error)
        else:
            return CudaKernels(device, dtype)
    return kernels
