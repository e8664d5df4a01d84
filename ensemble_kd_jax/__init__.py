"""Distil an ensemble of translation models into one model.

    import ensemble_kd_jax as ekd

    report = ekd.run("multi30k", "work")
    report.model().translate(["A dog runs."])

The names in `__all__` are the public API. Each is imported on first use, so that commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ensemble_kd_jax import runtime  # noqa: F401  # Records the time of import.

if TYPE_CHECKING:
    from ensemble_kd_jax.api.comparison import compare_systems
    from ensemble_kd_jax.api.evaluation import align_vectors, corpus_scores
    from ensemble_kd_jax.api.experiments import Report, run
    from ensemble_kd_jax.api.inference import Model, Translation, import_model, load
    from ensemble_kd_jax.api.inspection import inspect_data
    from ensemble_kd_jax.errors import UserError
    from ensemble_kd_jax.objectives.custom_loss import Prediction
    from ensemble_kd_jax.recipes.builder import Outcome, School

__version__ = "0.1.0"
__all__ = [
    "Model", "Outcome", "Prediction", "Report", "School", "Translation", "UserError",
    "align_vectors", "compare_systems", "corpus_scores", "import_model", "inspect_data", "load", "run",
]  # fmt: skip
_NAMES_BY_MODULE = {
    "api.comparison": ("compare_systems",),
    "api.evaluation": ("align_vectors", "corpus_scores"),
    "api.experiments": ("Report", "run"),
    "api.inference": ("Model", "Translation", "import_model", "load"),
    "api.inspection": ("inspect_data",),
    "errors": ("UserError",),
    "objectives.custom_loss": ("Prediction",),
    "recipes.builder": ("Outcome", "School"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
