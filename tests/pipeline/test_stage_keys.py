"""Stage keys name the directories of stored runs, so a changed key retrains a user's models.

`stage_keys.json` maps each scenario to the keys of its plan. Existing entries are never regenerated. To append the
entries of new scenarios, run `python tests/pipeline/test_stage_keys.py`.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import json
import pkgutil
import shutil
import sys
import tempfile
import typing
from collections.abc import Callable, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import pytest

import ensemble_kd_jax as ekd
from ensemble_kd_jax.config import loading
from ensemble_kd_jax.config.schema import Config, Recipe
from ensemble_kd_jax.pipeline.stage import Stage, sort_topologically
from ensemble_kd_jax.recipes.experiment import Experiment

GOLDEN_PATH = Path(__file__).with_name("stage_keys.json")
TESTS_DIRECTORY = Path(__file__).parents[1]
# A real digest hashes the function's bytecode, which differs between Python versions.
CUSTOM_LOSS_DIGEST = "0123456789abcdef" * 4

# In the values of overrides, "{inputs}" is replaced by the directory that `write_inputs` fills.
LOCAL_DATA = {"data.dir": "{inputs}/data"}
EN_DE = LOCAL_DATA | {"data.source": "en", "data.target": "de"}
SINGLE_TEACHER = EN_DE | {"recipe": "sel", "control": False, "teachers.l2r": 1, "teachers.r2l": 0}
TWO_TEACHERS = SINGLE_TEACHER | {"teachers.l2r": 2}
CS_DE = LOCAL_DATA | {"recipe": "hot_start", "data.source": "cs", "data.target": "de", "transfer.compare": "none"}
TRANSFER = CS_DE | {"parent.source": "en"}
OPERATIONAL_OVERRIDES = {
    "parallel": 3,
    "train.micro_tokens": 64,
    "train.shards": 2,
    "train.rematerialize": True,
    "train.checkpoint_seconds": 1,
    "decode.shard_lines": 7,
    "data.tfds_dir": "{inputs}/tfds",
    "pod.coordinator": "localhost:1234",
    "slurm.partition": "gpu",
}


@dataclasses.dataclass(frozen=True)
class Scenario:
    overrides: Mapping[str, Any]
    preset: str = "tiny"
    custom_recipe: Callable | None = None
    defaults_version: int = 1


def build_custom_loss_recipe(builder):
    student = builder.student("custom", builder.corpus, loss=lambda prediction: prediction.logits[:, 0])
    loss = dataclasses.replace(student.loss, digest=CUSTOM_LOSS_DIGEST)
    return ekd.Outcome([], dataclasses.replace(student, loss=loss))


RECIPE_OVERRIDES = {
    "baseline": EN_DE,
    "wel": EN_DE,
    "sel": EN_DE,
    "swel": EN_DE,
    "cheap": EN_DE,
    "best": EN_DE,
    "hot_start": LOCAL_DATA | {"data.source": "cs", "data.target": "de", "parent.source": "en"},
    "hot_distil": LOCAL_DATA | {"data.source": "cs", "data.target": "de", "parent.source": "en"},
    "ensemble_distillation": EN_DE,
    "data_diversification": EN_DE,
    "methods": EN_DE,
    "ablation": EN_DE,
    "teacher_count": EN_DE,
    "complementarity": EN_DE,
    "teacher_mixes": EN_DE,
    "alpha": EN_DE,
}
# The WMT presets name a tensorflow-datasets dataset, which planning does not open.
PRESET_OVERRIDES = {
    "base": EN_DE,
    "big": EN_DE,
    "demo": LOCAL_DATA,
    "mn_zh": LOCAL_DATA,
    "mn_zh_small": LOCAL_DATA,
    "multi30k": LOCAL_DATA,
    "multi30k_transfer": LOCAL_DATA,
    "tiny": EN_DE,
    "wmt14_en_de": {},
    "wmt16_en_ro": {},
    "wmt17_zh_en": {},
    "wmt17_zh_en_big": {},
}
COMPARISONS = ("none", "scratch", "baselines", "embeddings", "language_models", "vocabulary")
FEATURE_OVERRIDES = {
    "data/tsv": SINGLE_TEACHER | {"data.train": "{inputs}/pairs.tsv", "data.encoding": "latin-1"},
    "data/selection": SINGLE_TEACHER | {"data.deduplicate": True, "data.skip": 1, "data.limit": 2},
    "data/separate_vocabularies": SINGLE_TEACHER | {"vocabulary.joint": False, "vocabulary.algorithm": "unigram"},
    "model/marian_style": SINGLE_TEACHER | {"model.style": "marian", "student.decoder_layers": 1},
    "model/mask_predict": SINGLE_TEACHER | {"teachers.nat": 2, "distil.order": "nat", "decode.passes": 4},
    "model/mask_predict_complementarity": SINGLE_TEACHER | {"recipe": "complementarity", "teachers.nat": 1},
    "distil/closest": TWO_TEACHERS | {"distil.closest": True},
    "distil/members_only": TWO_TEACHERS | {"distil.outputs": "members"},
    "distil/ensembles_only": TWO_TEACHERS | {"distil.outputs": "ensembles", "distil.reference": False},
    "distil/warm_start": SINGLE_TEACHER | {"distil.warm_start": True, "student.decoder_layers": 1},
    "distil/right_to_left": EN_DE | {"recipe": "cheap", "distil.order": "r2l"},
    "distil/original_data": SINGLE_TEACHER | {"recipe": "swel", "distil.swel_data": "original"},
    "train/extra_steps": SINGLE_TEACHER | {"train.extra_steps": 100, "train.select": "chrf"},
    "distil/mbr": TWO_TEACHERS | {"distil.outputs": "mbr"},
    "metric/command": SINGLE_TEACHER | {"metric.command": "score-lines"},
    "teachers/external_models": SINGLE_TEACHER
    | {"teachers.models": "{inputs}/trained,{inputs}/right_to_left,{inputs}/imported,{inputs}/ensemble"},
    "teachers/external_model_wel": SINGLE_TEACHER | {"recipe": "wel", "teachers.models": "{inputs}/trained"},
    "teachers/pretrained": SINGLE_TEACHER
    | {"teachers.pretrained": f"google-t5/t5-small@{'0' * 40}", "teachers.monolingual": "{inputs}/source.txt"},
    "teachers/synthetic": SINGLE_TEACHER
    | {
        "teachers.synthetic": "{inputs}/pairs.tsv",
        "teachers.synthetic_source": "{inputs}/source.txt",
        "teachers.synthetic_target": "{inputs}/target.txt",
    },
    "teachers/external_translations": SINGLE_TEACHER | {"teachers.files": "{inputs}/translations.txt"},
    "teachers/fine_tuned": SINGLE_TEACHER | {"teachers.start": "{inputs}/imported"},
    "teachers/marian_separate_vocabularies": SINGLE_TEACHER | {"teachers.start": "{inputs}/marian_separate"},
    "teachers/source_monolingual": TWO_TEACHERS | {"teachers.monolingual": "{inputs}/source.txt"},
    "teachers/target_monolingual": SINGLE_TEACHER | {"teachers.target_monolingual": "{inputs}/target.txt"},
    "teachers/both_monolingual": SINGLE_TEACHER
    | {"teachers.monolingual": "{inputs}/source.txt", "teachers.target_monolingual": "{inputs}/target.txt"},
    "transfer/external_vectors": TRANSFER
    | {"transfer.vectors": "{inputs}/vectors.vec", "transfer.dictionary": "{inputs}/dictionary.txt"},
    "transfer/identical_seeds": TRANSFER
    | {"transfer.seeds": "identical", "transfer.rows": "neighbour", "transfer.lexicon": False},
    "transfer/unsupervised": TRANSFER | {"transfer.seeds": "none", "transfer.monolingual": "{inputs}/source.txt"},
    "transfer/frozen_parameters": TRANSFER
    | {"child.freeze": "target_embedding,decoder", "child.freeze_steps": 10, "child.seed": 1},
    "transfer/external_parent": CS_DE | {"parent.model": "{inputs}/trained", "parent.dir": "{inputs}/data"},
    "transfer/imported_parent": CS_DE | {"parent.model": "{inputs}/imported"},
    "transfer/new_target": CS_DE | {"parent.target": "en"},
    "transfer/multilingual_model": TRANSFER | {"transfer.multilingual_model": "example/bert"},
    "transfer/distillation": TRANSFER
    | {"recipe": "swel", "teachers.l2r": 1, "teachers.r2l": 1, "distil.sel_students": 1, "lm.weight": 0.5},
    "language_model/local_bert": TRANSFER | {"lm.weight": 0.5, "lm.model": "{inputs}/language_models/bert"},
    "language_model/local_gpt2": TRANSFER
    | {"lm.weight": 0.5, "lm.model": "{inputs}/language_models/gpt2", "lm.side": "decoder", "lm.layer": 2},
    "language_model/hub_name": TRANSFER | {"lm.weight": 0.5, "lm.model": "example/bert"},
    "language_model/target_monolingual": TRANSFER
    | {"lm.weight": 0.25, "lm.kind": "gpt", "lm.side": "decoder", "lm.monolingual": "{inputs}/target.txt"},
}
SCENARIOS = {
    **{f"recipe/{name}": Scenario(overrides | {"recipe": name}) for name, overrides in RECIPE_OVERRIDES.items()},
    **{f"preset/{name}": Scenario(overrides, preset=name) for name, overrides in PRESET_OVERRIDES.items()},
    **{f"comparison/{name}": Scenario(TRANSFER | {"transfer.compare": name}) for name in COMPARISONS},
    **{name: Scenario(overrides) for name, overrides in FEATURE_OVERRIDES.items()},
    "data/cleaning": Scenario(TRANSFER | {"data.clean": True}),
    "data/augmentation": Scenario(TRANSFER | {"data.augment": 0.25}),
    "data/romanian": Scenario({"data.respell_romanian": True, "recipe": "baseline"}, preset="wmt16_en_ro"),
    "data/weights_and_samples": Scenario(
        {key: value for key, value in SINGLE_TEACHER.items() if key != "data.dir"}
        | {"data.hold_out": 1, "data.train": "{inputs}/pairs.tsv:2"}
        | {"data.train_source": "{inputs}/data/train.en", "data.train_target": "{inputs}/data/train.de"}
        | {"data.test_source": "{inputs}/data/test.en,{inputs}/data/valid.en"}
        | {"data.test_target": "{inputs}/data/test.de,{inputs}/data/valid.de"}
    ),
    **{
        f"defaults-{version}/{name}": Scenario(overrides, preset=name, defaults_version=version)
        for version in (2, 3, 4, 5, 6)
        for name, overrides in PRESET_OVERRIDES.items()
    },
    **{
        f"defaults-{version}/recipe/best": Scenario(EN_DE | {"recipe": "best"}, defaults_version=version)
        for version in (4, 5, 6)
    },
    "custom/loss": Scenario(EN_DE, custom_recipe=build_custom_loss_recipe),
}


def write_inputs(directory):
    """Write the scenarios' input files. Keys hash their bytes, so the contents must not change."""
    contents = {
        f"data/{split}.{language}": f"{split} {language} 1\n{split} {language} 2\n{split} {language} 3\n"
        for split in ("train", "valid", "test")
        for language in ("cs", "de", "en", "mn", "zh")
    }
    contents |= {
        "pairs.tsv": "dog\tHund\n",
        "translations.txt": "eins\nzwei\ndrei\n",
        "source.txt": "source text\n",
        "target.txt": "target text\n",
        "vectors.vec": "1 2\npes 0.5 0.25\n",
        "dictionary.txt": "pes dog\n",
        "ensemble/ensemble.json": json.dumps({"format": 1, "members": ["member-1", "member-2"]}),
    }
    for name, content in contents.items():
        path = directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode())

    stored_run = TESTS_DIRECTORY / "formats" / "1"
    (trained_model,) = stored_run.glob("work/stages/teacher-l2r-1-*/model")
    for name in ("trained", "right_to_left", "ensemble/member-1", "ensemble/member-2"):
        shutil.copytree(trained_model, directory / name)
    record_path = directory / "right_to_left" / "model.json"
    record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"order": "r2l"}))
    shutil.copytree(stored_run / "imported", directory / "imported")
    shutil.copytree(TESTS_DIRECTORY / "language_models", directory / "language_models")
    ekd.import_model(TESTS_DIRECTORY / "marian" / "separate", directory / "marian_separate", source="en", target="de")


@contextmanager
def stub_missing_dependencies():
    """Planning checks that optional dependencies are installed, but does not call them."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if importlib.util.find_spec("tokenizers") is None:
            stub = importlib.util.module_from_spec(ModuleSpec("tokenizers", None))
            monkeypatch.setitem(sys.modules, "tokenizers", stub)
        yield


def plan_stages(scenario, input_directory, extra_overrides=None):
    overrides = {
        key: value.format(inputs=input_directory) if isinstance(value, str) else value
        for key, value in {**scenario.overrides, **(extra_overrides or {})}.items()
    }
    config = loading.load_config(scenario.preset, overrides, scenario.defaults_version)
    with stub_missing_dependencies():
        return sort_topologically(Experiment.from_config(config, scenario.custom_recipe).target_stages)


def get_sorted_keys(stages):
    return sorted(stage.key for stage in stages)


def read_golden_keys():
    return json.loads(GOLDEN_PATH.read_bytes())


def find_stage_classes(base=Stage):
    """Return the package's subclasses of `base` that have been imported, without those that tests define."""
    classes = set()
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith(f"{ekd.__name__}."):
            classes |= {subclass, *find_stage_classes(subclass)}
    return classes


def import_stage_modules():
    """Import every module of the packages that define stages, including modules that no scenario imports."""
    for package_name in {stage_class.__module__.rpartition(".")[0] for stage_class in find_stage_classes()}:
        for module in pkgutil.iter_modules(sys.modules[package_name].__path__, f"{package_name}."):
            importlib.import_module(module.name)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_inputs(directory)
    return directory


@pytest.fixture(scope="module")
def golden_keys():
    return read_golden_keys()


@pytest.mark.parametrize("name", SCENARIOS)
def test_keys_match_golden_file(name, input_directory, golden_keys):
    assert get_sorted_keys(plan_stages(SCENARIOS[name], input_directory)) == golden_keys[name]


def test_keys_do_not_depend_on_operational_settings_or_input_paths(input_directory, golden_keys, tmp_path):
    copied_inputs = shutil.copytree(input_directory, tmp_path / "copy")
    for name, scenario in SCENARIOS.items():
        assert get_sorted_keys(plan_stages(scenario, copied_inputs, OPERATIONAL_OVERRIDES)) == golden_keys[name], name


def test_operational_overrides_cover_every_operational_setting():
    for key, field in loading.iterate_fields(Config):
        # No stage holds the `pod` or `slurm` section, so one key of each is enough.
        if field.metadata.get("operational") and not key.startswith(("pod.", "slurm.")):
            assert key in OPERATIONAL_OVERRIDES
            assert OPERATIONAL_OVERRIDES[key] != field.default, key


def test_golden_file_has_one_entry_per_scenario(golden_keys):
    assert set(golden_keys) == set(SCENARIOS)


def test_scenarios_cover_every_recipe_preset_and_comparison():
    assert set(RECIPE_OVERRIDES) == set(typing.get_args(Recipe))
    assert set(PRESET_OVERRIDES) == set(loading.list_presets())
    assert set(COMPARISONS) == set(typing.get_args(dict(loading.iterate_fields(Config))["transfer.compare"].type))


def test_scenarios_cover_every_stage_kind(input_directory):
    planned_kinds = {stage.kind for scenario in SCENARIOS.values() for stage in plan_stages(scenario, input_directory)}
    import_stage_modules()
    concrete_classes = [stage_class for stage_class in find_stage_classes() if not inspect.isabstract(stage_class)]
    # Lists, not sets: two classes with the same kind would be indistinguishable in a key.
    assert sorted(planned_kinds) == sorted(stage_class.kind for stage_class in concrete_classes)


def append_missing_scenarios():
    golden_keys = read_golden_keys()
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        for name, scenario in SCENARIOS.items():
            if name not in golden_keys:
                golden_keys[name] = get_sorted_keys(plan_stages(scenario, Path(directory)))
    GOLDEN_PATH.write_bytes(json.dumps(golden_keys, indent=1, sort_keys=True).encode() + b"\n")


if __name__ == "__main__":
    append_missing_scenarios()
