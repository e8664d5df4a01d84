"""The root of the config. Each section's keys, defaults and ranges are in a module beside this one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ensemble_kd_jax.config.architecture import SIZES, Architecture, ArchitectureOverrides
from ensemble_kd_jax.config.cluster import PodConfig, SlurmConfig
from ensemble_kd_jax.config.data import DataConfig, VocabularyConfig
from ensemble_kd_jax.config.decoding import DecodeConfig, MetricConfig
from ensemble_kd_jax.config.fields import DEFAULTS_VERSION, define_field
from ensemble_kd_jax.config.training import DistilConfig, StudentConfig, TeachersConfig, TrainConfig
from ensemble_kd_jax.config.transfer import AlignConfig, ChildConfig, HintConfig, ParentConfig, TransferConfig

# Each recipe's function, as module:function in the `recipes` package. A config is validated without importing them.
RECIPES = {
    "baseline": "distillation:build_baseline_recipe",
    "wel": "distillation:build_wel_recipe",
    "sel": "distillation:build_sel_recipe",
    "swel": "distillation:build_swel_recipe",
    "cheap": "branches:build_cheap_recipe",
    "best": "branches:build_best_recipe",
    "hot_start": "hot_start:build_hot_start_recipe",
    "hot_distil": "hot_distillation:build_hot_distillation_recipe",
    "ensemble_distillation": "distillation:build_ensemble_distillation_recipe",
    "data_diversification": "distillation:build_data_diversification_recipe",
    "methods": "studies:build_methods_study",
    "ablation": "studies:build_ablation_study",
    "teacher_count": "studies:build_teacher_count_study",
    "complementarity": "studies:build_complementarity_study",
    "teacher_mixes": "studies:build_teacher_mixes_study",
    "alpha": "studies:build_alpha_study",
}
if TYPE_CHECKING:
    Recipe = str
else:
    Recipe = Literal[*RECIPES]


@dataclass(frozen=True)
class Config:
    """The configuration of a run. A key is the dotted path of a field."""

    recipe: Recipe = define_field("swel", "The method or study to run")
    seed: int = define_field(1, "Root seed; each model's seed is derived from it and the model's name", minimum=0)
    control: bool = define_field(
        default=True, description="Also train a baseline without teachers, for as many steps as a student"
    )
    parallel: int = define_field(
        0,
        "Concurrent stages, which divide the devices evenly; 0 sizes each stage to its model and batch",
        minimum=0,
        operational=True,
        requires="a run without slurm.partition",
        condition=lambda config, _: not config.slurm.partition,
    )
    defaults_version: int = define_field(
        DEFAULTS_VERSION,
        "Version of the defaults, presets and recipes; a work directory keeps the one that it was created with",
        minimum=1,
        maximum=DEFAULTS_VERSION,
        condition=lambda *_: True,
    )
    data: DataConfig = DataConfig()
    vocabulary: VocabularyConfig = VocabularyConfig()
    model: ArchitectureOverrides = ArchitectureOverrides(size="tiny")
    student: StudentConfig = StudentConfig()
    train: TrainConfig = TrainConfig()
    teachers: TeachersConfig = TeachersConfig()
    distil: DistilConfig = DistilConfig()
    parent: ParentConfig = ParentConfig()
    child: ChildConfig = ChildConfig()
    transfer: TransferConfig = TransferConfig()
    align: AlignConfig = AlignConfig()
    lm: HintConfig = HintConfig()
    decode: DecodeConfig = DecodeConfig()
    metric: MetricConfig = MetricConfig()
    pod: PodConfig = PodConfig()
    slurm: SlurmConfig = SlurmConfig()

    @property
    def has_parent(self) -> bool:
        """Whether the run's models are initialized from a parent."""
        return self.recipe in ("hot_start", "hot_distil") or self.parent != ParentConfig() or self.lm != HintConfig()

    @property
    def has_download(self) -> bool:
        """Whether the training text, or the parent's, is the corpus of `data.download`."""
        data = self.data
        parent = self.parent
        has_local_text = data.train or data.train_source or data.tfds
        has_default_parent_text = (parent.source or parent.target) and not (parent.dir or parent.model)
        return bool(data.download and not data.dir and (has_default_parent_text or not has_local_text))

    @property
    def teacher_architecture(self) -> Architecture:
        return self.model.apply_to(SIZES["tiny"])
