"""The programs that accelerators run, lowered for them without the hardware, and the step on simulated devices."""

import functools
import math
import re
from collections import Counter

import jax
import numpy as np
import pytest
from helpers import assert_trees_close
from jax import export
from jax._src import compiler
from jax._src.cudnn import fused_attention_stablehlo
from jax.sharding import NamedSharding
from jaxlib import xla_client

from ensemble_kd_jax.config.architecture import SIZES, Architecture
from ensemble_kd_jax.config.decoding import DecodeConfig
from ensemble_kd_jax.config.training import TrainConfig
from ensemble_kd_jax.data import packing
from ensemble_kd_jax.data.batching import BatchLoader
from ensemble_kd_jax.data.corpus import Corpus
from ensemble_kd_jax.decode.beam_loop import run_search
from ensemble_kd_jax.decode.beam_search import SearchPlanner
from ensemble_kd_jax.decode.beam_state import SourceBatch
from ensemble_kd_jax.decode.candidates import TokenConstraints
from ensemble_kd_jax.decode.mask_predict import fill_slots
from ensemble_kd_jax.models.ensemble import Ensemble
from ensemble_kd_jax.nn.configs import TransformerConfig
from ensemble_kd_jax.objectives.translation import LossInputs, TranslationObjective
from ensemble_kd_jax.runtime import sharding
from ensemble_kd_jax.runtime.backend import Backend, get_backend
from ensemble_kd_jax.runtime.compilation import JitFunction
from ensemble_kd_jax.runtime.tuning import TUNINGS, ComputeConfig
from ensemble_kd_jax.train import step
from ensemble_kd_jax.train.optimizer import Hyperparameters, TrainState

# No other axis has the size of the model dimension or of the head depth, so these sizes identify an operation.
MODEL_DIM = 208
HEAD_DEPTH = 104
ARCHITECTURE = Architecture(1, 1, MODEL_DIM, 48, MODEL_DIM // HEAD_DEPTH)
COMPUTE_CONFIGS = {"cuda": ComputeConfig("bfloat16", TUNINGS["gpu"]), "tpu": ComputeConfig("bfloat16", TUNINGS["tpu"])}
CUDNN_FORWARD = "__cudnn$fmhaScaleBiasSoftmax"
CUDNN_BACKWARD = "__cudnn$fmhaScaleBiasSoftmaxBackward"


@pytest.fixture(params=list(COMPUTE_CONFIGS))
def platform(request, monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91100)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda _: False)
    return request.param


def lower_function(platform, function, *arguments):
    """The StableHLO of the JitFunction `function`, with its own static and donated arguments."""
    jitted = jax.jit(function.function, **function.options)
    disabled_checks = [export.DisabledSafetyCheck.custom_call(name) for name in (CUDNN_FORWARD, CUDNN_BACKWARD)]
    exported = export.export(jitted, platforms=[platform], disabled_checks=disabled_checks)(*arguments)
    return exported.mlir_module()


def create_batch(batch_tokens, order="l2r"):
    rng = np.random.default_rng(0)
    corpus = Corpus.from_sentences(rng.integers(5, 400, (40, 7)).tolist(), rng.integers(5, 400, (40, 6)).tolist())
    return BatchLoader(corpus, packing.pack_corpus(corpus), batch_tokens, order, 1)[0]


def parse_tensor_types(text):
    """The shape and the element type of each tensor type in `text`."""
    matches = re.findall(r"tensor<((?:\d+x)*)(\w+)>", text)
    return [(tuple(map(int, dimensions.split("x")[:-1])), element_type) for dimensions, element_type in matches]


def assert_large_matmuls_are_bfloat16(module, vocabulary_size):
    matmuls = {line: parse_tensor_types(line) for line in module.splitlines() if "stablehlo.dot_general" in line}
    large_matmuls = [types for types in matmuls.values() if any(MODEL_DIM in shape for shape, _ in types)]
    for size in (vocabulary_size, ARCHITECTURE.feedforward):
        assert any(size in shape for types in large_matmuls for shape, _ in types)
    assert {tuple(element_type for _, element_type in types) for types in large_matmuls} == {("bf16",) * 3}
    # Attention's scores and their cotangents are float32, which the multiplication's algorithm rounds.
    for line, ((_, left_type), (_, right_type), _) in matmuls.items():
        assert left_type == right_type == "bf16" or "lhs_precision_type = bf16, rhs_precision_type = bf16" in line


def count_custom_calls(module):
    return Counter(re.findall(r'stablehlo\.custom_call @"?([^"(]+)', module))


def assert_no_host_communication(module):
    assert not [target for target in count_custom_calls(module) if "callback" in target]
    assert not re.search(r"stablehlo\.(infeed|outfeed|send|recv)\b", module)


@pytest.mark.parametrize("teacher_count", [0, 2])
def test_the_train_step_is_bfloat16_stays_on_the_device_and_donates_its_state(make_model, platform, teacher_count):
    model = make_model(architecture=ARCHITECTURE)
    mesh = sharding.create_mesh(jax.devices()[:1])
    teachers = Ensemble([model] * teacher_count).stack_members("bfloat16") if teacher_count else ()
    state = sharding.put_on_mesh(TrainState.from_weights(model.weights), mesh)
    module = lower_function(
        platform,
        step.train_step,
        TranslationObjective(model.network_config, COMPUTE_CONFIGS[platform]),
        mesh.abstract_mesh,
        "adam",
        frozenset(),
        state,
        LossInputs(0.1, 0.1, teachers, 0.5),
        jax.tree.map(lambda x: x[None], create_batch(128)),
        np.array(Hyperparameters(), np.float32),
    )
    assert_large_matmuls_are_bfloat16(module, len(model.vocabularies.target))
    assert_no_host_communication(module)
    parameters = re.search(r"func\.func public @main\((.*)\) ->", module)[1].split("%arg")[1:]
    is_donated = [bool(re.search(r"tf\.aliasing_output|jax\.buffer_donor", parameter)) for parameter in parameters]
    leaf_count = len(jax.tree.leaves(state))
    assert is_donated == [True] * leaf_count + [False] * (len(parameters) - leaf_count)
    # The encoder and the decoder have three attention layers. The teachers share one loop body.
    calls = count_custom_calls(module)
    expected_counts = (6 if teacher_count else 3, 3) if platform == "cuda" else (0, 0)
    assert (calls[CUDNN_FORWARD], calls[CUDNN_BACKWARD]) == expected_counts


@pytest.mark.parametrize("member_count", [1, 2])
def test_beam_search_is_bfloat16_stays_on_one_device_and_scatters_no_cache_on_a_tpu(make_model, platform, member_count):
    ensemble = Ensemble([make_model(architecture=ARCHITECTURE)] * member_count)
    vocabulary = ensemble.vocabularies.target
    planner = SearchPlanner(ensemble, DecodeConfig(), COMPUTE_CONFIGS[platform], get_backend())
    shape, sources = next(planner.plan_queues([(9,) * 7] * 500, 0))
    module = lower_function(
        platform,
        JitFunction(run_search, static_argnums=0),
        shape,
        ensemble.stack_members("bfloat16"),
        TokenConstraints.from_masks(vocabulary.is_banned, vocabulary.is_blank),
        SourceBatch.from_sources(sources, [5] * len(sources), shape),
    )
    assert_large_matmuls_are_bfloat16(module, len(vocabulary))
    assert_no_host_communication(module)
    assert "num_partitions = 1" in module and not re.search(r"stablehlo\.(all_|reduce_scatter|collective_)", module)
    assert count_custom_calls(module)[CUDNN_FORWARD] == (3 if platform == "cuda" else 0)
    scatter_types = re.findall(r'"stablehlo\.scatter".*?\}\) : \(([^\n]*)', module, re.DOTALL)
    operand_shapes = [parse_tensor_types(types)[0][0] for types in scatter_types]
    cache_shapes = [shape for shape in operand_shapes if {HEAD_DEPTH, MODEL_DIM} & set(shape)]
    assert operand_shapes and bool(cache_shapes) == (platform == "cuda")


def test_mask_predict_is_bfloat16_and_stays_on_the_device(make_model, platform):
    ensemble = Ensemble([make_model(architecture=ARCHITECTURE, order="nat")] * 2)
    vocabulary = ensemble.vocabularies.target
    corpus = Corpus.from_sentences([[9] * 7] * 20, [[8] * 6] * 20)
    batch = BatchLoader(corpus, [packing.pack_bucket(corpus, np.ones(20, bool), 64, 64)], 128, "nat", 1)[0]
    arguments = ensemble.stack_members("bfloat16"), vocabulary.is_banned, vocabulary.is_blank, batch
    module = lower_function(platform, fill_slots, COMPUTE_CONFIGS[platform], 10, *arguments)
    assert_large_matmuls_are_bfloat16(module, len(vocabulary))
    assert_no_host_communication(module)
    assert count_custom_calls(module)[CUDNN_FORWARD] == (3 if platform == "cuda" else 0)


@functools.cache
def create_simulated_backend(device_count):
    devices = xla_client.make_cpu_client(num_devices=device_count).devices()
    return Backend(devices, devices, "gpu")


def count_collectives(executable):
    text = executable.hlo_modules()[0].to_string()
    return Counter(re.findall(r" (all-[a-z-]+?|reduce-scatter|collective-[a-z]+)(?:-start)?\(", text))


@pytest.mark.parametrize("shard_count", [1, 2])
def test_a_step_on_four_devices_equals_one_device_with_minimal_collectives(make_model, monkeypatch, shard_count):
    model = make_model(architecture=Architecture(1, 1, 8, 8, 1))
    loss_inputs = LossInputs(0.1, 0.1, Ensemble([model] * 2).stack_members("float32"), 0.5)
    batch = create_batch(256)
    compile_or_get_cached = compiler.compile_or_get_cached
    executables = []

    def create_trainer(device_count, shard_count):
        backend = create_simulated_backend(device_count)
        objective = TranslationObjective(model.network_config, backend.get_compute_config("float32"))
        train_config = TrainConfig(steps=8, learning_rate=1e-3, micro_tokens=32, shards=shard_count)
        return step.create_trainer(
            objective, loss_inputs, train_config, TrainState.from_weights(model.weights), backend
        )

    def record_executable(*arguments, **options):
        executables.append(compile_or_get_cached(*arguments, **options))
        return executables[-1]

    single_trainer = create_trainer(1, 1)
    trainer = create_trainer(4, shard_count)
    expected_metrics = [single_trainer.run_step(batch, number) for number in (1, 2)]
    initial_arrays = jax.tree.leaves(trainer._state)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_or_get_cached", record_executable)
        metrics = [trainer.run_step(batch, number) for number in (1, 2)]
    assert len(executables) == 1  # The second step reuses the first one's.
    assert all(array.is_deleted() for array in initial_arrays)

    assert_trees_close(metrics, expected_metrics)
    # The gradient of a key's bias is only rounding noise, which Adam scales up.
    names = [name for name in model.weights if not name.endswith("key_value.bias")]
    records = trainer.copy_state().to_dict(), single_trainer.copy_state().to_dict()
    assert_trees_close(*([[record[key][name] for name in names] for key in record] for record in records))

    # The teachers' arrays have a leading axis of members.
    for tree, matrix_ndim in (trainer._state, 2), (trainer._loss_inputs, 3):
        for array in jax.tree.leaves(tree):
            expected_size = array.size // shard_count if array.ndim >= matrix_ndim else array.size
            assert [math.prod(shard.data.shape) for shard in array.addressable_shards] == [expected_size] * 4

    # Sharding adds an all-gather for each matrix of the student and the teachers, for the teachers' projection and
    # for the backward pass of each linear layer, a reduce-scatter for each matrix's gradient, and all-reduces for
    # those gradients and for the gradient's norm.
    collectives = count_collectives(*executables)
    matrix_count = sum(weight.ndim > 1 for weight in model.weights.values())
    assert collectives.pop("all-reduce") <= (3 if shard_count > 1 else 1)
    sharded_collectives = {"all-gather": 3 * matrix_count, "reduce-scatter": matrix_count}
    assert collectives == (sharded_collectives if shard_count > 1 else {})


@pytest.mark.long
def test_a_device_holds_its_share_of_a_sharded_big_model_and_one_layer_at_a_time():
    backend = create_simulated_backend(8)
    mesh = sharding.create_mesh(backend.devices, 8)
    network_config = TransformerConfig(SIZES["big"], 32_000)
    shapes = {
        name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in network_config.get_param_shapes().items()
    }
    state = TrainState.from_dict({"weights": shapes, "mean": shapes, "variance": shapes}, step=0)
    specs = sharding.remove_marks(sharding.get_partition_specs(sharding.mark_sharded(state, 8)))
    state = jax.tree.map(
        lambda x, spec: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), state, specs
    )
    # Two micro-batches of one row for each device, so that activations are negligible.
    batch = jax.tree.map(lambda x: x[:16].reshape(2, 8, *x.shape[1:]), create_batch(1024))
    lowered = step.train_step.jitted.lower(
        TranslationObjective(network_config, backend.get_compute_config("float32")),
        mesh.abstract_mesh,
        "adam",
        frozenset(),
        state,
        LossInputs(0.1, 0.1),
        jax.device_put(batch, NamedSharding(mesh, sharding.MICRO_BATCH_SPEC)),
        np.array(Hyperparameters(), np.float32),
    )
    memory = lowered.compile().memory_analysis()
    weight_bytes = 4 * sum(x.size for x in shapes.values())
    assert memory.argument_size_in_bytes == pytest.approx(3 * weight_bytes / 8, rel=0.01)
    assert memory.alias_size_in_bytes == pytest.approx(memory.argument_size_in_bytes, rel=0.01)
    # The output layer needs the whole embedding table, its gradient and a copy. The rest is the gradient's share, and
    # one layer's weights with their gradient.
    layer_bytes = 4 * sum(x.size for name, x in shapes.items() if name.startswith("decoder.layers.0."))
    table_bytes = 4 * shapes["embedding.table"].size
    assert memory.temp_size_in_bytes < 3 * table_bytes + weight_bytes / 8 + 2 * layer_bytes < weight_bytes
