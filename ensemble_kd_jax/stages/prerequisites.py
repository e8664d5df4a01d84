"""Checks that precede a run's first stage, and that finished stages do not need."""

from collections.abc import Iterable
from pathlib import Path

from ensemble_kd_jax.data.wmt import require_preparable_dataset
from ensemble_kd_jax.pipeline.stage import Stage, sort_topologically
from ensemble_kd_jax.stages.data import ReadDatasetStage


def require_datasets(target_stages: Iterable[Stage], work_directory: Path) -> None:
    """Raise `UserError` if an unfinished stage reads a dataset that cannot be prepared."""
    for stage in sort_topologically(target_stages):
        if isinstance(stage, ReadDatasetStage) and not stage.is_done(work_directory):
            require_preparable_dataset(stage.dataset, stage.tfds_directory)
