"""Each platform's tuning constants. They change the speed and the rounding of a result, and nothing else."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ensemble_kd_jax.config.decoding import Precision
from ensemble_kd_jax.runtime.cpu.kernels import CpuKernels
from ensemble_kd_jax.runtime.kernels import Kernels


class ScaledSize(NamedTuple):
    """A size that grows with a model's dimension, between two bounds."""

    minimum: int
    per_model_dim: float = 0
    maximum: float = math.inf

    def get_size(self, model_dim: int) -> int:
        return int(min(self.maximum, max(self.minimum, self.per_model_dim * model_dim)))


@dataclass(frozen=True)
class Tuning:
    kernels: Kernels
    compiler_options: tuple[tuple[str, Any], ...]
    workers_per_device: int  # With two, one worker prepares or detokenizes while the other's search runs.
    serializes_launches: bool  # A GPU fails if one thread launches a program while another captures a CUDA graph.
    exports_searches: bool  # Whether traced searches are stored on disk. cuDNN's calls cannot be serialized.

    device_activations: int  # The target tokens times the model's width at which a training step saturates a device.
    stages_per_device: int  # Concurrent stages on one device, if they are small enough to saturate it only together.
    shared_throughput: float  # That of so many stages together, relative to one alone. Only estimates use it.

    splits_fused_projections: bool  # Three multiplications give queries, keys and values without copying them.
    micro_batch_tokens: ScaledSize  # Target positions in one forward and backward pass of a device.
    loss_chunk_tokens: int  # Target positions whose logits exist at once,
    loss_chunk_bytes: float  # unless all models' logits would take more than this. The backend sets it.
    unrolls_teacher_softmax: bool  # One fused pass then reads all teachers' logits, with no accumulator.
    scoring_batch_tokens: int
    language_model_batch_tokens: int

    search_rows: ScaledSize  # Beams in one search step.
    max_search_slots: ScaledSize  # Sentences in one search step.
    small_search_slots: tuple[tuple[int, int], ...]  # Up to so many sentences take at most so many slots.
    slot_alignment: int  # Slots come in multiples of this, so that fused attention can merge their rows.
    admission_divisor: int  # Free slots are refilled when they are this fraction (1 / n) of all.
    max_queue_depth: int  # Sentences in one call of the search, as a multiple of its slots.
    bucket_cost: int  # Padding positions that take as long as one more search shape takes to load and to drain.
    adapts_cache_size: bool  # Later calls keep a cache size that most sentences needed. Rounding then depends on them.
    selects_from_logits: bool  # Whether a single model's candidates are selected without storing probabilities.


# A narrow model gains from activations that fit the processor's cache, and a wide one from large matrices.
_CPU = Tuning(
    kernels=CpuKernels(),
    compiler_options=(("xla_cpu_prefer_vector_width", 512),),
    workers_per_device=1,
    serializes_launches=False,
    exports_searches=True,
    device_activations=1 << 22,
    stages_per_device=1,
    shared_throughput=1,
    splits_fused_projections=False,
    micro_batch_tokens=ScaledSize(512, 2),
    loss_chunk_tokens=512,
    loss_chunk_bytes=math.inf,
    unrolls_teacher_softmax=False,
    scoring_batch_tokens=512,
    language_model_batch_tokens=1024,
    search_rows=ScaledSize(40, 30 / 128, 240),
    max_search_slots=ScaledSize(20, 1 / 4),
    small_search_slots=((4, 2), (32, 8)),
    slot_alignment=1,
    admission_divisor=16,
    max_queue_depth=64,
    bucket_cost=20_000,
    adapts_cache_size=False,
    selects_from_logits=False,
)
_GPU = Tuning(
    kernels=Kernels(attention="cudnn"),
    compiler_options=(
        # Hosts would divide the autotuning among them, and wait forever for one that found the result in its cache.
        ("xla_gpu_shard_autotuning", False),
        # cuBLAS fuses biases and activations, and needs far less autotuning than the generated kernels.
        ("xla_gpu_enable_triton_gemm", False),
        # Merging would undo `splits_fused_projections`.
        ("xla_gpu_dot_merger_threshold_mb", 0),
        # Otherwise XLA drops the rounding of the loss's error, and stores that in float32 too.
        ("xla_allow_excess_precision", False),
    ),
    workers_per_device=1,
    serializes_launches=True,
    exports_searches=False,
    device_activations=1 << 22,
    stages_per_device=1,
    shared_throughput=1,
    splits_fused_projections=True,
    micro_batch_tokens=ScaledSize(16_384),
    loss_chunk_tokens=16_384,
    loss_chunk_bytes=math.inf,
    unrolls_teacher_softmax=True,
    scoring_batch_tokens=4096,
    language_model_batch_tokens=16_384,
    search_rows=ScaledSize(4096),
    max_search_slots=ScaledSize(2048),
    small_search_slots=((32, 32), (1024, 256)),
    slot_alignment=16,
    admission_divisor=8,
    max_queue_depth=8,
    bucket_cost=100_000,
    adapts_cache_size=True,
    selects_from_logits=True,
)
_TPU = dataclasses.replace(
    _GPU,
    kernels=Kernels(cache_update="one_hot"),
    compiler_options=(),
    workers_per_device=2,
    serializes_launches=False,
    exports_searches=True,
    stages_per_device=1,
    shared_throughput=1,
)
TUNINGS = {"cpu": _CPU, "gpu": _GPU, "tpu": _TPU}


@dataclass(frozen=True)
class ComputeConfig:
    """How a network is computed. Compiled functions take it as a static argument.

    Attributes:
        precision: The dtype of the inputs of matrix multiplications; never "auto".
        rematerialize: Whether the backward pass recomputes each block's activations instead of storing them.
    """

    precision: Precision
    tuning: Tuning
    rematerialize: bool = False

    @property
    def kernels(self) -> Kernels:
        return self.tuning.kernels

    @property
    def activation_dtype(self) -> Any:
        return self.kernels.get_activation_dtype(self.precision)
