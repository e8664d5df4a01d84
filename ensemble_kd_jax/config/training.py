"""The config sections for training teachers and students."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from ensemble_kd_jax.config.architecture import ArchitectureOverrides, Order, select_overrides
from ensemble_kd_jax.config.fields import define_field

Optimizer = Literal["adam", "muon"]


@dataclass(frozen=True)
class TrainConfig:
    """The hyperparameters of a training run."""

    steps: int = define_field(
        4000, "Training steps of a teacher or a parent; those of other models are derived from it", minimum=1
    )
    extra_steps: int = define_field(
        0, "Further training steps of the finished student and its baselines", minimum=0, optional=True
    )
    batch_tokens: int = define_field(
        2048, "Target tokens per training step, including padding, over all devices", minimum=1
    )
    micro_tokens: int = define_field(
        0, "Target tokens per micro-batch on one device or core; 0 is automatic", minimum=0, operational=True
    )
    shards: int = define_field(
        1,
        "Devices over which the weights, the optimizer state and the teachers are sharded; 0 is all",
        minimum=0,
        operational=True,
    )
    rematerialize: bool = define_field(
        default=False,
        description="Recompute each layer in the backward pass, which saves memory and costs time",
        operational=True,
    )
    optimizer: Optimizer = define_field(
        "adam", "AdamW, or Muon for the matrices of linear layers and AdamW for the other weights", optional=True
    )
    learning_rate: float = define_field(5e-3, "Peak learning rate", above=0)
    warmup: int = define_field(400, "Warmup steps; at most a quarter of the training run", minimum=0)
    schedule: Literal["linear", "inverse_sqrt"] = define_field("linear", "Learning rate decay after the warmup")
    dropout: float = define_field(0.2, "Dropout on embeddings and on each block's output", minimum=0, below=1)
    token_dropout: float = define_field(
        0.0, "Probability that an input subword is replaced by the mask token", minimum=0, below=1, optional=True
    )
    consistency_weight: float = define_field(
        0.0,
        "R-Drop: weight of the prediction under other dropout masks in the target; it doubles a step's cost",
        minimum=0,
        below=1,
        optional=True,
    )
    label_smoothing: float = define_field(0.1, "Probability mass spread over the other subwords", minimum=0, below=1)
    adam_beta2: float = define_field(0.98, "Adam's second decay rate", minimum=0, below=1)
    weight_decay: float = define_field(0.0, "Decoupled weight decay on matrices", minimum=0)
    clip: float = define_field(1.0, "Maximum gradient norm; 0 disables clipping", minimum=0)
    precision: Literal["auto", "float32", "bfloat16"] = define_field(
        "auto", "Input type of matrix multiplications; weights stay float32"
    )
    validate_every: int = define_field(500, "Training steps between validations", minimum=1)
    select: Literal["bleu", "chrf", "loss"] = define_field("bleu", "Validation metric that ranks checkpoints")
    patience: int = define_field(
        0,
        "Stop after this many validations without improvement; 0 disables early stopping",
        minimum=0,
        previous_defaults={5: 10},
    )
    average: int = define_field(
        3, "Number of best checkpoints to average; the average is kept if it validates best", minimum=1
    )
    checkpoint_seconds: float = define_field(300.0, "Time between checkpoints", minimum=0, operational=True)


@dataclass(frozen=True)
class StudentConfig(ArchitectureOverrides):
    """How the students and the control differ from the teachers."""

    dropout: float | None = define_field(None, "The students' and the control's train.dropout", minimum=0, below=1)
    learning_rate: float | None = define_field(None, "The students' and the control's train.learning_rate", above=0)
    warmup: int | None = define_field(None, "The students' and the control's train.warmup", minimum=0)
    batch_tokens: int | None = define_field(None, "The students' and the control's train.batch_tokens", minimum=1)

    def apply_to_training(self, base: TrainConfig) -> TrainConfig:
        """Return `base` with the hyperparameters that are set."""
        return dataclasses.replace(base, **select_overrides(self, base))


@dataclass(frozen=True)
class TeachersConfig:
    """The teachers, and the additional text that they translate."""

    l2r: int = define_field(3, "Number of left-to-right teachers", minimum=0)
    r2l: int = define_field(3, "Number of right-to-left teachers", minimum=0)
    nat: int = define_field(0, "Number of Mask-Predict teachers", minimum=0)
    models: str = define_field(
        "", "Comma-separated directories of trained models to use as additional teachers", is_training_input=True
    )
    pretrained: str = define_field(
        "",
        "Comma-separated Hugging Face names or directories of translation or chat models to use as teachers",
        is_training_input=True,
    )
    prompt: str = define_field(
        "",
        "A chat teacher's prompt, with {text} and optionally {source_language} and {target_language}",
        requires="a chat model in teachers.pretrained",
    )
    prefix: str = define_field(
        "",
        "A sequence-to-sequence teacher's task prefix, instead of that for data.source and data.target",
        requires="a sequence-to-sequence model in teachers.pretrained",
    )
    start: str = define_field(
        "",
        "Directory of a trained model to fine-tune the teachers from; it sets the vocabulary",
        is_training_input=True,
    )
    start_learning_rate: float = define_field(
        1e-4, "Peak learning rate of models fine-tuned from teachers.start or an imported parent", above=0
    )
    start_optimizer: Optimizer | None = define_field(
        "adam", "The optimizer of those models; None is train.optimizer", previous_defaults={3: None}
    )
    files: str = define_field(
        "", "Comma-separated files of any system's translations of the training sources", is_training_input=True
    )
    synthetic: str = define_field(
        "", "Comma-separated bitext files of any sources with a system's translations", is_training_input=True
    )
    synthetic_source: str = define_field(
        "", "Comma-separated source files of further synthetic bitexts", is_training_input=True
    )
    synthetic_target: str = define_field(
        "",
        "The translations of each file of teachers.synthetic_source, as text or n-best lists",
        is_training_input=True,
    )
    monolingual: str = define_field(
        "",
        "Comma-separated files of additional source text for the teachers to translate",
        is_training_input=True,
        requires="SEL data and a teacher model to translate the text; teachers.files cannot translate it",
    )
    target_monolingual: str = define_field(
        "", "Comma-separated files of additional target text to back-translate", is_training_input=True
    )

    def apply_to_fine_tuning(self, base: TrainConfig) -> TrainConfig:
        """Return `base` with the learning rate and the optimizer for a pretrained model."""
        optimizer = self.start_optimizer or base.optimizer
        return dataclasses.replace(base, learning_rate=self.start_learning_rate, optimizer=optimizer)


@dataclass(frozen=True)
class DistilConfig:
    """How the students and the control are trained."""

    steps_factor: float = define_field(
        2.0, "Training steps of a student and of the control, as a multiple of train.steps", above=0
    )
    dropout_factor: float | None = define_field(
        None,
        "Dropout on SEL data, as a multiple of train.dropout; None is 0.5, or 1 for cheap and best below 20,000 pairs",
        minimum=0,
        maximum=1,
        previous_defaults={5: 0.5},
    )
    control_dropout: float | None = define_field(
        None, "The control's dropout, if not student.dropout or train.dropout", minimum=0, below=1
    )
    sel_students: int = define_field(3, "Number of SEL students that SWEL distills into one", minimum=1)
    wel_teacher_weight: float = define_field(0.75, "Weight (alpha) of the teachers' term in WEL", minimum=0, maximum=1)
    swel_teacher_weight: float = define_field(0.5, "Weight (alpha) of the teachers' term in SWEL", minimum=0, maximum=1)
    swel_data: Literal["sel", "original"] = define_field("sel", "Training data of SWEL's last student")
    order: Order = define_field("l2r", "Generation order of the students and the control")
    warm_start: bool = define_field(
        default=False, description="Initialize the students and the control from a teacher's weights"
    )
    outputs: Literal["all", "members", "ensembles", "mbr"] = define_field(
        "all", "The translations in the SEL data; mbr keeps the consensus of each source's translations by chrF"
    )
    reference: bool = define_field(default=True, description="Include the reference in the SEL data")
    closest: bool = define_field(
        default=False, description="Use the hypothesis closest to the reference in a teacher's n-best list"
    )
    alphas: str = define_field("0.25,0.5,0.75,1", "Comma-separated teacher weights that the alpha recipe compares")
