"""Compile a kernel for an NVIDIA GPU, and call it through jax-triton."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array, export
from triton.language.extra import libdevice

from purejaxdqn.ops.fused.kernel import Kernel, define_function

COMPILER_OPTIONS = {
    "num_stages": 1,
    "enable_fp_fusion": True,
    "sanitize_overflow": False,
    # XLA assembles the kernel with the user's CUDA 13.x, which may be older than Triton's own.
    "ptx_version": 88,
}
MAX_CACHED_KERNELS = 200


@functools.lru_cache(maxsize=16)
def define_kernel(source: str) -> Any:
    """Return the Triton function that `source` defines, which is compiled when it is called."""
    return triton.jit(
        define_function(
            source, tl=tl, libdevice=libdevice, device_function=triton.jit(noinline=True)
        )
    )


def launch_kernel(
    kernel: Kernel, seed_count: int, compute_capability: int, *operands: Array
) -> Sequence[Array]:
    """Run `kernel` on a GPU of `compute_capability`, with `seed_count` thread blocks.

    `operands` are its `read_only` and `in_place` arrays. The results are its `in_place` and
    `write_only` arrays, as they are after the launch.
    """
    source, read_only_count = kernel.print_source(seed_count, operands), len(kernel.read_only)
    options = {"num_warps": kernel.warp_count, **COMPILER_OPTIONS}
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]

    def export_call() -> export.Exported:
        import jax_triton

        def call_triton(*operands: Array) -> list[Array]:
            refs = list(map(jax.new_ref, operands[read_only_count:]))
            outputs = jax_triton.triton_call(
                *operands[:read_only_count],
                *refs,
                kernel=define_kernel(source),
                out_type=[x.get_type(seed_count) for x in kernel.write_only],
                grid=seed_count,
                compute_capability=compute_capability,
                backend_options=options,
            )
            return [*map(jax.freeze, refs), *outputs]

        # The call's format is not stable across releases, so the cache key has their versions.
        check = export.DisabledSafetyCheck.custom_call(jax_triton.CUSTOM_CALL_TARGET_NAME)
        exporter = export.export(jax.jit(call_triton), platforms=["cuda"], disabled_checks=[check])
        return exporter(*types)

    versions = list(map(version, ("jaxlib", "jax-triton", "triton")))
    parameters = kernel.parameters
    key = repr((source, parameters, options, types, seed_count, compute_capability, versions))
    return load_or_export(key, export_call).call(*operands)


def load_or_export(key: str, export_call: Callable[[], export.Exported]) -> export.Exported:
    """Return the result of `export_call()`, from a cache on disk if `key` is in it.

    jax-triton compiles while JAX lowers, which is before JAX can look in its compilation cache.
    This cache is in the same directory, and is disabled unless that is a local one.
    """
    root = jax.config.jax_compilation_cache_dir
    if not jax.config.jax_enable_compilation_cache or not root or "://" in root:
        return export_call()
    path = Path(root, "triton_kernels", hashlib.sha256(key.encode()).hexdigest())
    with contextlib.suppress(OSError):
        checksum, _, payload = path.read_bytes().partition(b"\n")
        if checksum.decode(errors="replace") == hashlib.sha256(payload).hexdigest():
            path.touch()
            return export.deserialize(bytearray(payload))
    exported = export_call()
    with contextlib.suppress(OSError):  # the cache only saves time
        path.parent.mkdir(parents=True, exist_ok=True)
        payload = bytes(exported.serialize())
        path.write_bytes(hashlib.sha256(payload).hexdigest().encode() + b"\n" + payload)
        for stale_path in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_CACHED_KERNELS]:
            stale_path.unlink()
    return exported
