"""The flags that distribute one run over several processes."""

import argparse
import os
import re
import zlib
from typing import Any, NamedTuple

from purejaxdqn.errors import InputError, require_package
from purejaxdqn.storage.files import summarize_error

HEARTBEAT_TIMEOUT_SECONDS = 30  # a process that is silent for this long counts as dead
COORDINATOR_PORTS = range(61_440, 65_536)  # the range that JAX's own cluster detection uses


def add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag to `parser` for each field of `ClusterFlags`."""
    group = parser.add_argument_group("distributed training")
    group.add_argument(
        "--distributed",
        action="store_true",
        help="divide the seeds among the tasks of a SLURM or Open MPI job",
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="address of process 0, outside such a job"
    )
    group.add_argument("--processes", metavar="N", type=int, help="number of processes")
    group.add_argument("--process-id", metavar="N", type=int, help="index of this process, from 0")


class ClusterFlags(NamedTuple):
    """The values of the flags in `add_cluster_flags`."""

    distributed: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def join_cluster(self) -> bool:
        """Connect to the other processes, if any flag is set. This blocks until all have joined.

        Returns:
            Whether this process is the leader, which writes and prints the result.

        Raises:
            InputError: if the flags are invalid, or `distributed` is set outside a job.
            ConnectionError: if the connection fails.
        """
        if self == ClusterFlags():
            return True
        self._validate_flags()
        import jax

        from purejaxdqn.runtime import cluster

        # The preemption service would intercept SIGTERM, on which a run must write a checkpoint.
        jax.config.update("jax_enable_preemption_service", False)
        arguments = _add_open_mpi_5_arguments(
            {
                "coordinator_address": self.coordinator,
                "num_processes": self.processes,
                "process_id": self.process_id,
            }
        )
        address = arguments["coordinator_address"] or ""
        # By default JAX binds every interface, which processes on one machine do not need.
        is_loopback = address.startswith(("localhost:", "127.", "[::1]:"))
        try:
            jax.distributed.initialize(
                **arguments,
                coordinator_bind_address=address if is_loopback else None,
                heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            )
        except ValueError as error:
            raise InputError(
                "--distributed finds no SLURM or Open MPI job here; start the command with srun "
                "or mpirun, or set --coordinator, --processes and --process-id"
            ) from error
        except (ImportError, RuntimeError) as error:
            raise ConnectionError(
                f"cannot join the other processes: {summarize_error(error)}"
            ) from error
        cluster.connect()
        return cluster.is_leader()

    def _validate_flags(self) -> None:
        if not self.distributed and None in (self.coordinator, self.processes, self.process_id):
            raise InputError(
                "--coordinator, --processes and --process-id go together; set all three"
            )
        if self.coordinator is not None:
            match = re.fullmatch(r"[^/\s]+:(?P<port>\d+)", self.coordinator)
            if not match or not 0 < int(match["port"]) < 2**16:
                raise InputError(f"--coordinator must be HOST:PORT, not {self.coordinator!r}")
        process_id = self.process_id or 0
        if self.processes is not None and not 0 <= process_id < self.processes:
            raise InputError(
                f"--process-id must be at least 0 and below --processes {self.processes}, "
                f"not {process_id}"
            )


def _add_open_mpi_5_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Complete the `arguments` of `jax.distributed.initialize`, inside an Open MPI 5 job.

    JAX detects earlier versions by the variable that names the first host, which version 5 lacks.
    """
    if "OMPI_COMM_WORLD_SIZE" not in os.environ or "OMPI_MCA_orte_hnp_uri" in os.environ:
        return arguments

    def read_variable(suffix: str) -> int:
        return int(os.environ.get(f"OMPI_COMM_WORLD_{suffix}", 0))

    detected: dict[str, Any] = {
        "num_processes": read_variable("SIZE"),
        "process_id": read_variable("RANK"),
        "local_device_ids": [read_variable("LOCAL_RANK")],
    }
    is_single_machine = read_variable("LOCAL_SIZE") == read_variable("SIZE")
    if is_single_machine:
        job_hash = zlib.crc32(os.environ.get("PMIX_NAMESPACE", "").encode())
        port = COORDINATOR_PORTS[job_hash % len(COORDINATOR_PORTS)]
        detected["coordinator_address"] = f"localhost:{port}"
    elif arguments["coordinator_address"] is None:
        require_package("mpi4py", "Open MPI 5 on several machines, without --coordinator,")
        detected["cluster_detection_method"] = "mpi4py"
    explicit = {name: value for name, value in arguments.items() if value is not None}
    return arguments | detected | explicit
