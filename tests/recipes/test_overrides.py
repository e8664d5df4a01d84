"""An override that the run would ignore is rejected. These tests only plan."""

import gzip
import hashlib
import json
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import corpus_files
import pytest
from helpers import parse_changes

import ensemble_kd_jax as ekd
from ensemble_kd_jax.cli.main import create_parser
from ensemble_kd_jax.data import datasets
from ensemble_kd_jax.models import loading as model_loading
from ensemble_kd_jax.recipes import transfer
from ensemble_kd_jax.recipes.overrides import plan_experiment

ROOT = Path(__file__).parents[2]
(STORED_MODEL,) = ROOT.glob("tests/formats/1/work/stages/teacher-l2r-1-*/model")
TRANSFER = "recipe=hot_start data.source=cs parent.source=en"
NAMED_SPLITS = " ".join(
    f"data.{split}_source=corpus/{split}.en data.{split}_target=corpus/{split}.de"
    for split in ("train", "valid", "test")
)
ONLY_FILES = "recipe=sel teachers.l2r=0 teachers.r2l=0 teachers.files=other.de"


def write_corpus(directory):
    directory.mkdir(exist_ok=True)
    for split in ("train", "valid", "test"):
        for language in ("cs", "de", "en", "mn", "zh"):
            if not (directory / f"{split}.{language}.gz").exists():
                (directory / f"{split}.{language}").write_text(f"{directory.name} {split} {language}\n")
    return directory


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """Run in a directory of small inputs, and return the list of the `data` sections that requested a download."""
    requests = []
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus")
    Path("other.de").write_text("Ein Hund.\n")
    shutil.copytree(STORED_MODEL, "model")
    monkeypatch.setattr(
        datasets, "download_multi30k", lambda data: requests.append(data) or write_corpus(tmp_path / "cache")
    )
    monkeypatch.setattr(transfer, "_require_module", lambda *_: None)
    return requests


def plan_run(assignments, config_name="multi30k", recipe=None):
    overrides = dict(assignment.split("=") for assignment in assignments.split())
    return plan_experiment(config_name, {"data.dir": "corpus"} | overrides, recipe)


@pytest.mark.parametrize(
    ("context", "assignment", "advice"),
    [
        ("recipe=swel", "distil.wel_teacher_weight=0.3", "used with recipe=wel|best|methods|teacher_count."),
        ("recipe=baseline", "student.width=64", "recipe=wel|sel|swel"),
        ("recipe=baseline", "control=false", "recipe=wel|sel|swel"),
        ("recipe=wel", "teachers.r2l=1", "distil.order=r2l"),
        ("recipe=wel", "distil.outputs=members", "recipe=sel|swel"),
        ("recipe=wel control=false", "distil.control_dropout=0.1", "control=True"),
        ("recipe=wel", "decode.passes=4", "requires a Mask-Predict"),
        ("recipe=wel", "decode.shard_lines=5", "translates a corpus"),
        ("recipe=cheap", "teachers.l2r=2", "recipe=baseline"),
        ("recipe=baseline", "teachers.models=model", "recipe=wel|sel"),
        ("recipe=baseline teachers.start=model", "model.width=64", "Remove it."),
        (ONLY_FILES, "teachers.monolingual=corpus/test.en", "teachers.files cannot translate it"),
        ("recipe=swel", "slurm.gpus=8", "requires slurm.partition"),
        ("recipe=swel", "pod.hosts=2", "requires pod.coordinator"),
        ("recipe=swel pod.coordinator=auto", "pod.host=1", "pod.coordinator=ADDRESS:PORT"),
        ("recipe=swel slurm.partition=gpu", "parallel=2", "without slurm.partition"),
        ("recipe=swel", "data.mirror=mirror", "requires data.download"),
        ("recipe=swel", "data.tfds_dir=datasets", "requires data.tfds"),
        (f"recipe=swel {NAMED_SPLITS}", "data.dir=corpus", "requires a split"),
        ("recipe=wel", "child.dropout=0.1", "requires a parent"),
        (TRANSFER, "lm.model=example/bert", "lm.weight=0.5"),
        (TRANSFER, "child.freeze_steps=5", "requires child.freeze"),
        (f"{TRANSFER} align.steps=0", "align.batch=8", "requires align.steps above 0"),
    ],
)
def test_unused_override_is_rejected_with_what_would_use_it(context, assignment, advice, downloads):
    with pytest.raises(ekd.UserError) as error:
        plan_run(f"{context} {assignment}")
    message = str(error.value)
    assert message.lower().startswith(f"{assignment} has no effect in this run of {context.split()[0]}.".lower())
    assert advice in message
    assert not downloads


@pytest.mark.parametrize(
    "assignments",
    [
        "model.size=base model.width=512",
        "model.style=marian model.norm=post",
        "student.width=128",
        "recipe=baseline distil.control_dropout=0.30 slurm.gpus=1",  # The preset's values.
        "teachers.nat=1 decode.passes=4",
        "train.micro_tokens=64 parallel=2 decode.shard_lines=5",
        "slurm.partition=gpu slurm.gpus=8 slurm.decode_jobs=2",
        "recipe=hot_start data.source=cs parent.model=model parent.source=en",
    ],
)
def test_used_or_redundant_override_is_accepted(assignments, downloads):
    assert plan_run(assignments).target_stages
    assert not downloads


def test_every_unused_override_is_named_before_any_work(ekd):
    flags = ["--config.data.dir=corpus", "--config.slurm.cpus=2", "--config.pod.hosts=2"]
    for dry_run in ([], ["--dry-run"]):
        message = ekd("run", "--config=multi30k", "--workdir=work", *flags, *dry_run, fails=True)
        assert "pod.hosts" in message and "slurm.cpus" in message
    assert not Path("work").exists()


def test_custom_recipe_is_checked_by_what_it_builds(capsys):
    def train_alone(school):
        print("planning")
        return ekd.Outcome([], school.student("alone", school.corpus))

    assert plan_run("student.width=64", recipe=train_alone).final.architecture.width == 64
    assert capsys.readouterr().out == "planning\n"
    with pytest.raises(ekd.UserError, match=r"teachers\.l2r=2 has no effect in this run of recipe=train_alone"):
        ekd.run("multi30k", "work", parse_changes({"data__dir": "corpus", "teachers__l2r": 2}), recipe=train_alone)


def test_config_file_may_have_unused_values_but_no_unused_input():
    values = {"data": {"source": "en", "target": "de"}, "teachers": {"r2l": 2}}
    Path("mine.py").write_text(f"def get_config(): return {values}")
    assert plan_run("recipe=wel", "mine.py").config.teachers.r2l == 2
    values["teachers"]["files"] = "other.de"
    Path("mine.py").write_text(f"def get_config(): return {values}")
    with pytest.raises(ekd.UserError, match=r"teachers\.files=other\.de has no effect"):
        plan_run("recipe=wel", "mine.py")


@pytest.mark.parametrize(
    ("assignments", "expected_names"),
    [
        ("teachers.files=other.de teachers.monolingual=corpus/test.en seed=3", {"other.de", "test.en"}),
        (
            "data.limit=5 data.deduplicate=true data.max_length=50 "
            "data.test_source=corpus/test.en data.test_target=other.de",
            set(),
        ),
        ("recipe=wel teachers.start=model teachers.models=model data.skip=1", {"model"}),
        ("recipe=hot_start data.source=cs parent.model=model child.steps_factor=2 data.limit=5 seed=3", {"model"}),
        (f"{TRANSFER} transfer.monolingual=other.de parent.limit=5 vocabulary.size=500", {"other.de", "train.cs"}),
    ],
)
def test_replanning_digests_each_file_and_loads_each_model_once(monkeypatch, assignments, expected_names):
    counts = Counter()
    file_digest = hashlib.file_digest
    load_ensemble = model_loading.load_ensemble

    def count_digest(file, algorithm):
        counts[Path(file.name).name] += 1
        return file_digest(file, algorithm)

    def count_load(directories):
        counts.update(directories)
        return load_ensemble(directories)

    monkeypatch.setattr(hashlib, "file_digest", count_digest)
    monkeypatch.setattr(model_loading, "load_ensemble", count_load)
    plan_run(assignments)
    assert {"train.de", *expected_names} <= counts.keys()
    assert set(counts.values()) == {1}


def test_replanning_repeats_no_message(capfd):
    plan_run("recipe=hot_start data.source=cs parent.model=model child.steps_factor=2")
    assert capfd.readouterr().err.count("there is no lexicon") == 1


def test_next_command_sees_a_changed_file():
    first_key = plan_run("teachers.files=other.de").final.key
    Path("other.de").write_text("Eine Katze.\n")
    assert plan_run("teachers.files=other.de").final.key != first_key


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"teacher_wieght": 1}, "no keyword 'teacher_wieght'.*teacher_weight"), ({"role": "pupil"}, "control.*'pupil'")],
)
def test_invalid_student_keyword_lists_the_valid_ones(keywords, message):
    with pytest.raises(ekd.UserError, match=message):
        plan_run("", recipe=lambda school: school.student("mine", school.corpus, **keywords))


def write_bitext(path):
    pairs = [("A dog.", "Ein Hund.")]
    records = corpus_files.build_records(pairs)
    content = {
        ".csv": lambda: corpus_files.encode_csv([("en", "de"), *pairs]),
        ".jsonl": lambda: corpus_files.encode_json_lines(records),
        ".parquet": lambda: corpus_files.encode_parquet(records),
        ".tmx": lambda: corpus_files.encode_tmx(records),
    }[path.suffixes[0]]()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def create_named_inputs(overrides):
    """Create the files and directories that a documented command names."""
    for key, value in overrides.items():
        for name in value.split(","):
            if key in ("data.dir", "parent.dir"):
                write_corpus(Path(name))
            elif key in ("data.train", "data.valid", "data.test"):
                write_bitext(Path(name.partition(":")[0]))
            elif key in ("teachers.models", "teachers.start", "parent.model"):
                shutil.copytree(STORED_MODEL, name, dirs_exist_ok=True)
            elif key == "teachers.pretrained":
                Path(name).mkdir(parents=True, exist_ok=True)
                for file_name in ("config.json", "model.safetensors"):
                    Path(name, file_name).write_text("{}")
            elif key.startswith("teachers.synthetic") or key.endswith(
                ("monolingual", "files", "vectors", "dictionary")
            ):
                Path(name.removesuffix(".gz")).unlink(missing_ok=True)
                Path(name).write_bytes(gzip.compress(b"dog Hund\n") if name.endswith(".gz") else b"dog Hund\n")


def test_every_documented_run_command_is_accepted():
    pages = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    commands = re.findall(r"^(?:\w+=\w+ )?ekd (run .*)", pages.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 20
    for command in commands:
        local_command = re.sub(r"gs://bucket/|/shared/", "", command)
        arguments, flags = create_parser().parse_known_args(shlex.split(local_command, comments=True))
        overrides = dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)
        create_named_inputs(overrides)
        assert plan_experiment(arguments.config, overrides).target_stages, command


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_every_notebook_run_is_accepted(path, monkeypatch):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    first_index = next(index for index, cell in enumerate(cells) if "parameters" in cell["metadata"].get("tags", ()))
    monkeypatch.setattr(ekd, "run", lambda name, _, overrides: plan_experiment(name, overrides))
    namespace = {"ekd": ekd, "Path": Path, "WORK": "work"}
    for cell in cells[first_index:]:
        if "report" not in namespace:
            exec("".join(cell["source"]), namespace)
    assert namespace["report"].target_stages
