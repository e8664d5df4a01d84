"""The config sections for running on several hosts."""

from dataclasses import dataclass
from typing import Any

from ensemble_kd_jax.config.decoding import DECODING_KINDS
from ensemble_kd_jax.config.fields import define_field

_WITH_COORDINATOR: dict[str, Any] = {
    "requires": "pod.coordinator",
    "condition": lambda config, _: config.pod.coordinator,
}
_WITH_ADDRESS: dict[str, Any] = {
    "requires": "pod.coordinator=ADDRESS:PORT",
    "condition": lambda config, _: config.pod.coordinator not in ("", "auto"),
}
_WITH_PARTITION: dict[str, Any] = {
    "requires": "slurm.partition",
    "condition": lambda config, _: config.slurm.partition,
}


@dataclass(frozen=True)
class PodConfig:
    """Training on several hosts."""

    coordinator: str = define_field(
        "", "Run on several hosts: auto lets JAX detect them, or give host 0's ADDRESS:PORT", operational=True
    )
    hosts: int | None = define_field(
        None, "With a coordinator address: the number of processes", minimum=1, **_WITH_ADDRESS
    )
    host: int | None = define_field(
        None, "With a coordinator address: this process's index, from 0", minimum=0, **_WITH_ADDRESS
    )
    lost_seconds: int = define_field(
        100, "Heartbeat timeout, after which an unresponsive host ends the job", minimum=5, **_WITH_COORDINATOR
    )


@dataclass(frozen=True)
class SlurmConfig:
    """Running stages as Slurm jobs."""

    partition: str = define_field("", "Submit each stage as a Slurm job to this partition", operational=True)
    cpu_partition: str = define_field(
        "", "Partition for stages that need no GPU, if not slurm.partition", **_WITH_PARTITION
    )
    gpus: int = define_field(1, "GPUs per training job; other jobs use at most one", minimum=0, **_WITH_PARTITION)
    cpus: int = define_field(8, "CPU cores per job", minimum=1, **_WITH_PARTITION)
    memory: str = define_field("32G", "Memory per job, in sbatch's format", **_WITH_PARTITION)
    minutes: int = define_field(
        1440,
        "Time limit per job; a job saves a checkpoint and requeues itself just before it",
        minimum=5,
        **_WITH_PARTITION,
    )
    decode_jobs: int = define_field(
        8,
        "Size of the job array that translates a corpus",
        minimum=1,
        requires="slurm.partition and a recipe that translates a corpus",
        condition=lambda config, stage_kinds: config.slurm.partition and stage_kinds & DECODING_KINDS,
    )
    options: str = define_field("", "Additional sbatch options, as in '--account=mt --qos=low'", **_WITH_PARTITION)
