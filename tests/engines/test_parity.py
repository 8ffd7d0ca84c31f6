"""One result: every engine, option and rank count against one process, in fp64."""

import functools

import pytest

from sslrun.engines.fsdp import FSDP
from sslrun.methods.registry import METHODS
from sslrun.runtime import comm
from tests.support.commands import CONFIG_DIR, SMALL, difference, metrics, saved_state, train
from tests.support.methods import for_every_method, small

TOLERANCE = 1e-9
ENGINES = ["ddp", "sharded_ddp", "fsdp"]
OPTIONS = [
    "distributed=ddp",
    "distributed=ddp distributed.gradient_as_bucket_view=false distributed.reduce_buffer_size=0",
    "distributed=ddp distributed.static_graph=true train.activation_checkpointing=true",
    "distributed=ddp distributed.find_unused_parameters=true train.activation_checkpointing=true",
    "distributed=sharded_ddp distributed.reduce_buffer_size=-1",
    "distributed=sharded_ddp distributed.reduce_buffer_size=0 train.activation_checkpointing=true",
    "distributed=sharded_ddp distributed.reduce_buffer_size=100 data.workers=1",
    "distributed=fsdp",
    "distributed=fsdp distributed.reshard_after_forward=false",
    "distributed=fsdp distributed.cpu_offload=true train.activation_checkpointing=true",
]


@pytest.fixture(scope="module")
def run(images, tmp_path_factory):
    """Trains six steps, across the end of an epoch, and returns the run folder."""

    @functools.cache
    def run(method, overrides="", before=None, vit=False):
        folder = tmp_path_factory.mktemp("run")
        common = [*images, *SMALL, *small(method, vit), "train.precision=fp64", "train.steps=6"]
        output = train(*common, f"run.dir={folder}", *overrides.split(), *CONFIG_DIR, before=before)
        assert "UserWarning" not in output
        return folder

    return run


def assert_same_run(folder, reference):
    assert difference(folder, reference) < TOLERANCE
    for key in ("train/loss", "train/grad_norm", "val/loss", "val/knn_top1"):
        assert dict(metrics(folder, key)) == pytest.approx(dict(metrics(reference, key)), abs=TOLERANCE, rel=0)


@pytest.mark.parametrize(
    ("method", "options"),
    for_every_method([f"{option} distributed.nproc={3 - n % 2}" for n, option in enumerate(OPTIONS)]),
)
def test_every_option_equals_one_process(run, method, options):
    assert_same_run(run(method, options), run(method))


@pytest.mark.full
@pytest.mark.parametrize("options", [f"{option} distributed.nproc={2 + n % 2}" for n, option in enumerate(OPTIONS)])
@pytest.mark.parametrize("method", METHODS)
def test_every_option_on_the_other_number_of_ranks(run, method, options):
    assert_same_run(run(method, options), run(method))


@pytest.mark.parametrize("engine", ENGINES[1:])
def test_sharded_engines_on_one_rank(run, engine):
    assert_same_run(run("probe", f"distributed={engine}"), run("probe"))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("optimizer", ["optim=lars optim.lr=5 optim.weight_decay=0.1", "optim=sgd optim.lr=0.1"])
def test_optimizers(run, optimizer, engine):
    setting = f"{optimizer} optim.layer_decay=0.7 optim.final_weight_decay=0.3"
    assert_same_run(run("probe", f"{setting} distributed={engine} distributed.nproc=3"), run("probe", setting))


def test_hybrid_sharding_on_two_by_two_ranks(run):
    setting = "optim=lars optim.lr=5 optim.clip_norm=0.5 loss.unused=varying"
    hybrid = run("probe", f"{setting} distributed=fsdp distributed.nproc=4 distributed.shard_ranks=2")
    assert_same_run(hybrid, run("probe", f"{setting} distributed.find_unused_parameters=true"))
    assert len(list(hybrid.glob("checkpoints/*/*.safetensors"))) == 2


@pytest.mark.parametrize(
    "options",
    [
        "distributed.find_unused_parameters=true",
        "distributed.find_unused_parameters=true distributed.reduce_buffer_size=0",
        "distributed=sharded_ddp",
        "distributed=sharded_ddp distributed.reduce_buffer_size=0",
        "distributed=sharded_ddp distributed.reduce_buffer_size=100",
        "distributed=fsdp",
    ],
)
@pytest.mark.parametrize(("layout", "alone"), [("3", ""), ("2 train.micro_batch_size=3", "train.micro_batch_size=6")])
def test_unused_parameters_that_differ_by_rank_and_step(run, options, layout, alone):
    setting = "loss.unused=varying"
    reference = run("probe", f"{setting} distributed.find_unused_parameters=true {alone}")
    assert_same_run(run("probe", f"{setting} {options} distributed.nproc={layout}"), reference)
    state = saved_state(reference)
    assert 0 < state["optim/adamw/rare.weight/step"] < 6, "the layer must sit out some steps"
    assert state["optim/adamw/last.weight/step"] == 3
    assert "optim/adamw/never.weight/step" not in state


def test_a_static_graph_allows_parameters_that_are_never_used(run):
    setting = "loss.unused=never"
    static = run("probe", f"{setting} distributed.static_graph=true distributed.nproc=3")
    assert_same_run(static, run("probe", f"{setting} distributed.find_unused_parameters=true"))


ACCUMULATING = [
    "distributed.nproc=1 train.micro_batch_size=4",
    "distributed.nproc=2 train.micro_batch_size=2",
    "distributed.nproc=3 train.micro_batch_size=2 distributed.static_graph=true train.activation_checkpointing=true",
    "distributed.nproc=2 train.micro_batch_size=3 distributed=sharded_ddp",
    "distributed.nproc=3 train.micro_batch_size=2 distributed=fsdp train.activation_checkpointing=true",
]


@pytest.mark.parametrize(
    ("method", "options"), for_every_method(ACCUMULATING, always=["probe"], never=["jigsaw", "npid", "deepcluster_v2"])
)
def test_accumulation_without_batch_norm_equals_the_full_batch(run, method, options):
    assert_same_run(run(method, options, vit=True), run(method, vit=True))


@pytest.mark.full
def test_ibot_with_sinkhorns_centring_and_ranks_that_mask_nothing(run):
    setting = "loss.sinkhorn_iterations=3 loss.mask_p=0.1"
    assert_same_run(run("ibot", f"{setting} {ACCUMULATING[-1]}", vit=True), run("ibot", setting, vit=True))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=() if name == "probe" else pytest.mark.full)
        for name, method in METHODS.items()
        if not method.needs_vit
    ],
)
def test_accumulation_with_batch_norm_depends_only_on_the_group(run, method, engine):
    spread = run(method, f"distributed={engine} distributed.nproc=3 train.micro_batch_size=2")
    assert_same_run(spread, run(method, "train.micro_batch_size=6"))
    assert difference(spread, run(method)) > 1e-3
    assert "BatchNorm normalises 6 images at a time" in (spread / "train.log").read_text()


def test_unsynchronised_batch_norm_is_the_same_on_every_engine(run):
    first, *others = (
        run("simclr", f"distributed={engine} distributed.nproc=2 distributed.sync_batchnorm=false")
        for engine in ENGINES
    )
    for other in others:
        assert_same_run(other, first)
    assert difference(first, run("simclr")) > 1e-3


def local_gather_backward():
    comm._Gather.backward = staticmethod(lambda ctx, grad: comm.own_rows(grad))


def local_lars_norm():
    FSDP.add_parts = lambda self, values: values


@pytest.mark.parametrize("fault", [local_gather_backward, local_lars_norm])
def test_the_comparison_catches_a_local_shortcut(run, fault):
    setting = "optim=lars optim.lr=5"
    spread = f"{setting} distributed=fsdp distributed.nproc=2"
    assert difference(run("simclr", spread), run("simclr", setting)) < TOLERANCE
    assert difference(run("simclr", spread, fault), run("simclr", setting)) > 1e-4
