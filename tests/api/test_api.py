"""The Python API gives what the commands give, and takes custom recipes and losses."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import QUICK_SETTINGS, SMALL, assert_trees_close, read_report

import ensemble_kd_jax as api
from ensemble_kd_jax.data import packing, text
from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.objectives.custom_loss import CustomLoss
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective

TEACHER_WEIGHT = 0.5
# As in the tests of the commands, whose compiled programs these reuse.
DECODE_OPTIONS = {"precision": "float32", "length_ratio": 0.5, "length_extra": 4}
DECODE_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in DECODE_OPTIONS.items()]


def test_every_public_name_exists_and_is_documented():
    assert all(getattr(api, name).__doc__ for name in api.__all__) and not hasattr(api, "nothing")


def test_a_model_gives_what_the_commands_give(make_model, source_lines, ekd, tmp_path):
    make_model().save(tmp_path / "model")
    model = api.load(tmp_path / "model")
    sources = source_lines[:4]
    source_path = tmp_path / "source.txt"
    source_path.write_bytes(text.encode_lines(sources))
    model_flag = f"--model={tmp_path}/model"
    command = ["translate", model_flag, "--input", source_path, *DECODE_FLAGS]
    translations = model.translate(iter(sources), **DECODE_OPTIONS)
    assert translations == ekd(*command).split("\n")[:-1]
    assert model.translate("\ufeff " + sources[0].replace(" ", "\r\n") + "\n", **DECODE_OPTIONS) == translations[0]
    assert model.translate([]) == [] and model.translate([""], **DECODE_OPTIONS) == [""]
    rows = [
        f"{line_number}\t{translation.score:.4f}\t{translation.text}"
        for line_number, nbest_list in enumerate(model.nbest(sources, 3, **DECODE_OPTIONS), 1)
        for translation in nbest_list
    ]
    assert rows == ekd(*command, "--nbest=3").split("\n")[:-1]

    targets = [source.partition(" ")[2] for source in sources]
    target_path = tmp_path / "target.txt"
    target_path.write_bytes(text.encode_lines(targets))
    output = ekd("score", model_flag, f"--source={source_path}", f"--target={target_path}", "--precision=float32")
    assert [f"{score:.4f}" for score in model.score(sources, targets, precision="float32")] == output.split()
    output = ekd("evaluate", "--hypotheses", source_path, "--references", target_path, "--language=en", "--json")
    assert api.corpus_scores(sources, targets, language="en") == json.loads(output)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.translate(["Fine.", float("nan")]), "line 2: nan is not a string"),
        (lambda model: model.translate(["a" * 100_001]), "line 1: longer than the limit"),
        (lambda model: model.translate(["a"], beams=2), "nearest is 'beam'"),
        (lambda model: model.score(["a", "b"], ["c"]), "2 in the sources and 1 in the targets"),
        (lambda model: model.export("gs://bucket/model", "ctranslate2"), "must be a local path"),
        (lambda _: api.load(["a", "b"]), "load\\(first, second\\)"),
    ],
)
def test_invalid_arguments_are_rejected(make_model, call, message):
    with pytest.raises(api.UserError, match=message):
        call(api.Model(Ensemble([make_model()])))


def test_the_report_of_a_run(work_directory, corpus_directory):
    report = api.run("tiny", work_directory, QUICK_SETTINGS | {"data.dir": corpus_directory})
    assert report == api.Report.open(work_directory) and report.systems == read_report(work_directory)["systems"]
    assert report.data["verdict"]["headline"] in " ".join(repr(report).split())
    assert report._repr_html_().count("<") == 2 and "ensemble of 2" in repr(report.model("ensemble-l2r"))
    assert repr(api.load(work_directory)) == repr(report.model())
    with pytest.raises(api.UserError, match="It has teacher-l2r-1"):
        report.model("nobody")


def compute_wel_loss(prediction, teacher_weight):
    labels = jax.nn.one_hot(prediction.labels, prediction.logits.shape[-1])
    target_probabilities = teacher_weight * prediction.teachers + (1 - teacher_weight) * labels
    return -(target_probabilities * jax.nn.log_softmax(prediction.logits)).sum(-1)


def test_wel_as_a_custom_loss_equals_the_built_in_loss(make_model, backend):
    architecture = dataclasses.replace(SMALL, decoder_layers=1, norm="post", style="marian")
    model = make_model(0, architecture)
    corpus = Corpus.from_sentences([[9] * 7, [7] * 3] * 5, [[8] * 6, [11] * 9] * 5)
    teachers = Ensemble([make_model(1, architecture), make_model(2, architecture)]).stack_members("float32")
    loss_inputs = LossInputs(0.0, 0.0, teachers, 0.75)
    batch = BatchLoader(corpus, packing.pack_corpus(corpus), 128, "l2r", 1)[0]

    def compute_loss(weights, custom_loss):
        compute_config = backend.get_compute_config("float32")
        objective = TranslationObjective(model.network_config, compute_config, custom_loss=custom_loss)
        return objective(weights, loss_inputs, batch)["loss"][0]

    @jax.jit  # In one program, the forward passes that both losses have in common are compiled once.
    def differentiate_both_losses(weights):
        custom_loss = CustomLoss.from_function(functools.partial(compute_wel_loss, teacher_weight=0.75))
        return [jax.value_and_grad(compute_loss)(weights, loss) for loss in (custom_loss, None)]

    assert_trees_close(*differentiate_both_losses(model.weights), tolerance=1e-3)


def test_a_loss_digest_covers_all_that_it_reads(monkeypatch):
    def compute_digest(scale, **options):
        def compute_loss(prediction, power=1):
            return sum(scale * jnp.abs(compute_wel_loss(prediction, TEACHER_WEIGHT)) ** power for _ in range(1))

        return CustomLoss.from_function(functools.partial(compute_loss, **options)).digest

    digests = [compute_digest(1), compute_digest(2), compute_digest(1, power=2), compute_digest(np.ones(2))]
    assert compute_digest(1) == digests[0]
    monkeypatch.setitem(globals(), "TEACHER_WEIGHT", 0.25)
    digests.append(compute_digest(1))
    monkeypatch.setitem(globals(), "compute_wel_loss", lambda prediction, teacher_weight: teacher_weight)
    assert len({*digests, compute_digest(1)}) == 6
    config_class = type("Config", (), {"__module__": __name__, "power": 1})
    original_digest = compute_digest(config_class)
    config_class.power = 2
    assert compute_digest(config_class) != original_digest
    assert CustomLoss.from_function(lambda x: x.logits) != CustomLoss.from_function(lambda x: x.labels)
    with pytest.raises(api.UserError, match="read only"):
        compute_digest(object())


def test_a_loss_digest_covers_its_decorators_and_its_methods():
    def scale_loss(factor, function):
        return functools.wraps(function)(lambda prediction: factor * function(prediction))

    def create_callable(method):
        return dataclasses.make_dataclass("Loss", ["power"], namespace={"__call__": method})(2)

    losses = [scale_loss(factor, function) for factor in (1, 2) for function in (compute_wel_loss, jnp.abs)]
    losses += [compute_wel_loss, create_callable(lambda self, x: x.logits), create_callable(lambda self, x: x.labels)]
    assert len(set(map(CustomLoss.from_function, losses))) == 7
    assert CustomLoss.from_function(jax.jit(scale_loss(1, compute_wel_loss))) == CustomLoss.from_function(losses[0])


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (lambda school: school.teacher("l2r", 1), "must return Outcome"),
        (lambda school: api.Outcome([], school.student("../up", school.corpus)), "a name of its own"),
        (lambda school: api.Outcome(school.control, school.student("control", school.corpus, 0.5)), "name of its own"),
    ],
)
def test_an_invalid_recipe_is_rejected_before_any_work(corpus_directory, tmp_path, recipe, message):
    with pytest.raises(api.UserError, match=message):
        api.run("tiny", tmp_path, QUICK_SETTINGS | {"data.dir": corpus_directory}, recipe=recipe)
    assert not list(tmp_path.iterdir())
