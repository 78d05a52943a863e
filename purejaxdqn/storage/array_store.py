"""Save and restore a dictionary of NumPy arrays with Orbax, from a single process."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

METADATA_BYTES = 100_000  # the space to allow for Orbax's files other than the arrays
ORBAX_SPECIAL_CHARACTERS = set("[*?\\")


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Create the directory `path` and write `arrays` there. No array may be empty.

    Raises:
        OSError, ValueError: if writing fails. TensorStore reports a full disk as the latter.
    """
    _check_disk_space(path.parent, arrays)
    with _make_checkpointer() as checkpointer, _make_safe_path(path.parent) as parent:
        checkpointer.save(parent / path.name, arrays)


def restore_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays that `save_arrays` wrote to `path`."""
    with _make_checkpointer() as checkpointer, _make_safe_path(path) as safe_path:
        return dict(checkpointer.restore(safe_path))


def read_selected_arrays(path: Path, prefixes: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Return those of `restore_arrays(path)` whose names start with one of `prefixes`.

    This reads Orbax's TensorStore database directly. Orbax would print a traceback for each
    pending read if another process deleted `path` meanwhile.
    """
    import tensorstore

    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path.resolve()}/"}}
    store = tensorstore.KvStore.open(spec).result()
    arrays = {}
    for key in store.list().result():
        name, _, file_name = key.decode().rpartition("/")
        if file_name == ".zarray" and name.startswith(prefixes):
            array = tensorstore.open({"driver": "zarr"}, kvstore=store / f"{name}/").result()
            arrays[name] = array.read().result()
    return arrays


def _make_checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, and a short run never needs it

    # By default, Orbax waits for every process of a cluster to join a save or a restore.
    process_index = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(
        process_index, {process_index}, barrier_sync_key_prefix=f"process_{process_index}"
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        # Nothing modifies the arrays during a save, so Orbax need not copy them.
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but Orbax warns without it
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,  # compression would hold a second copy in memory
        multiprocessing_options=single_process,
        type_handler_registry=registry,
    )
    return ocp.Checkpointer(handler, multiprocessing_options=single_process)


@contextlib.contextmanager
def _make_safe_path(directory: Path) -> Iterator[Path]:
    """Yield a path to `directory` that Orbax cannot misread, through a symlink if necessary.

    Orbax treats brackets as a glob pattern and a backslash as a separator, and it collapses ".."
    without resolving symlinks.
    """
    resolved = directory.resolve()
    if ORBAX_SPECIAL_CHARACTERS.isdisjoint(resolved.as_posix()):
        yield resolved
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        symlink = Path(temporary_directory, "link")
        symlink.symlink_to(resolved)
        yield symlink


def _check_disk_space(directory: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write `arrays` to a temporary file, so that a full disk or quota raises a plain `OSError`.

    Orbax would report it with pages of tracebacks.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        file.write(bytes(METADATA_BYTES))
        file.writelines(array.reshape(-1).view(np.uint8).data for array in arrays.values())
