"""The CUDA and NCCL paths, against the CPU. With one GPU, two ranks share it as if they were on two hosts."""

import functools
import json
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from sslrun.data.config import DataConfig
from sslrun.data.views import augment
from sslrun.data.views.config import ViewsConfig
from sslrun.data.views.parameters import draw
from sslrun.methods.registry import METHODS
from sslrun.seeding import derive
from tests.support.commands import SMALL, TINY, Command, difference, free_port, metrics, train
from tests.support.images import texture
from tests.support.masks import write_scenes
from tests.support.methods import small
from tests.support.objects import config_of, started_learner
from tests.support.starts import start

ENGINES = ["ddp", "sharded_ddp", "fsdp"]
EXACT = ["train.precision=fp64", "train.steps=6", "data.workers=1"]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not os.path.exists("/dev/nvidiactl") or not os.environ["SSLRUN_TEST_GPUS"], reason="needs a GPU"
    ),
]


def show_gpus(visible):
    """CUDA reads this when it starts, which only this interpreter's forks let it do."""
    os.environ.pop("CUDA_VISIBLE_DEVICES")
    os.environ.update({} if visible == "all" else {"CUDA_VISIBLE_DEVICES": visible})
    import sslrun.apps.train
    import sslrun.commands.train.rank
    import sslrun.launch.start  # noqa: F401


@pytest.fixture(scope="module")
def interpreter():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, show_gpus, [os.environ["SSLRUN_TEST_GPUS"]]) as pool:
        yield pool


@pytest.fixture
def with_gpus(interpreter):
    """Calls a function of this file in a process that sees the GPUs."""
    return lambda *call: interpreter.submit(forked, os.getcwd(), *call).result(600)


def forked(folder, function, *arguments):
    os.chdir(folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def alone(*arguments):
    return Command(*arguments, "distributed.nproc=1").wait(seconds=400)


def on_two_ranks(*arguments):
    if torch.cuda.device_count() > 1:
        return Command(*arguments, "distributed.nproc=2").wait()
    # NCCL refuses two ranks on one GPU of one host.
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NCCL_NET": "Socket"}
    rank_of = functools.partial(Command, *arguments)
    first, second = (rank_of(env=env | {"RANK": rank, "NCCL_HOSTID": f"host{rank}"}) for rank in "01")
    with second:
        return first.wait() + second.wait()


def assert_same_run(folder, reference):
    assert difference(folder, reference) < 1e-9
    for key in ("train/loss", "train/grad_norm", "val/loss", "val/knn_top1"):
        assert dict(metrics(folder, key)) == pytest.approx(dict(metrics(reference, key)), abs=1e-9, rel=0)


@pytest.mark.parametrize(("method", "engine"), [(name, ENGINES[n % 3]) for n, name in enumerate(METHODS)])
def test_every_method_on_two_ranks_equals_the_cpu(images, with_gpus, method, engine):
    common = [*images, *SMALL, *small(method), *EXACT, "views.blur_p=0.5"]
    train(*common, "run.dir=cpu")
    output = with_gpus(on_two_ranks, "train", *common, f"distributed={engine}", "run.dir=gpu")
    assert "2 x cuda" in output and "Triton" not in output and "Warning" not in output, output
    assert_same_run("gpu", "cpu")


@pytest.mark.parametrize(
    "options",
    [
        "distributed=fsdp distributed.cpu_offload=true train.activation_checkpointing=true",
        "distributed=sharded_ddp distributed.reduce_buffer_size=0 train.micro_batch_size=3",
        "distributed.static_graph=true train.micro_batch_size=3",
    ],
)
def test_engine_options_equal_the_cpu(images, with_gpus, options):
    common = [*images, *SMALL, *small("simclr", vit=True), *EXACT]
    train(*common, "run.dir=cpu")
    with_gpus(on_two_ranks, "train", *common, *options.split(), "run.dir=gpu")
    assert_same_run("gpu", "cpu")


@pytest.mark.parametrize(
    ("network", "mode", "engine"),
    [("vit", "lora", "fsdp"), ("vit", "last_blocks", "ddp"), ("convnet", "full", "sharded_ddp")],
)
def test_an_adaptation_on_two_ranks_equals_the_cpu(images, with_gpus, network, mode, engine):
    common = [*images, *SMALL, *start(network, "dino"), *EXACT, f"adapt={mode}", "adapt.head_warmup_fraction=0.5"]
    common += ["views.vertical_flip_p=0.5", "views.quarter_turn_p=0.5", "optim.eps=1e-4"]
    train(*common, "run.dir=cpu")
    with_gpus(on_two_ranks, "train", *common, f"distributed={engine}", "run.dir=gpu")
    assert_same_run("gpu", "cpu")


def test_a_run_moves_between_the_gpu_and_the_cpu(images, with_gpus):
    common = [*images, *TINY, *EXACT]
    train(*common, "run.dir=cpu")
    assert "1 x cuda" in with_gpus(alone, "train", *common, "run.dir=moved", "train.stop_at=2")
    train(*common, "run.dir=moved", "train.stop_at=4")
    with_gpus(alone, "train", *common, "run.dir=moved", "distributed=fsdp")
    assert_same_run("moved", "cpu")


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_deterministic_run_resumes_bit_for_bit(images, with_gpus, engine, precision):
    common = ["train", *images, *TINY, "train.steps=6", "data.workers=1", f"distributed={engine}"]
    common += [f"train.precision={precision}", "train.deterministic=true"]
    with_gpus(on_two_ranks, *common, "run.dir=whole")
    with_gpus(on_two_ranks, *common, "run.dir=broken", "train.stop_at=3")
    with_gpus(on_two_ranks, *common, "run.dir=broken")
    assert difference("broken", "whole") == 0


def test_a_compiled_run_writes_a_trace(images, with_gpus):
    with_gpus(
        alone, "train", *images, *SMALL, *small("dino", vit=True), "train.steps=8", "train.compile=true",
        "train.profile=2", "run.dir=run",
    )  # fmt: skip
    (trace,) = Path("run/profile").iterdir()
    assert any(event.get("cat") == "kernel" for event in json.loads(trace.read_text())["traceEvents"])
    assert 0 < metrics("run", "speed/gpu_compute")[0][1] < 1


@pytest.mark.parametrize("protocol", ["knn", "linear", "low_shot", "retrieval", "health", "finetune"])
def test_evaluation_agrees_with_the_cpu(images, with_gpus, protocol):
    common = ["evaluate", *images, "model=convnet", "model.width=4", "data.size=16", f"eval={protocol}"]
    common += ["data.workers=1", "train.precision=fp64"]
    common += ["train.batch_size=12", "train.steps=6"] if protocol == "finetune" else []
    Command(*common, "out=cpu.json").wait()
    with_gpus(alone, *common, "out=gpu.json")
    assert scores("cpu.json") and scores("gpu.json") == pytest.approx(scores("cpu.json"), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("head", ["knn", "linear"])
def test_segmentation_on_two_ranks_agrees_with_the_cpu(with_gpus, head):
    common = ["evaluate", *write_scenes("scenes"), "model=convnet", "model.width=4", "data.size=32"]
    common += ["eval=segmentation", f"eval.head={head}", "data.workers=1", "train.precision=fp64"]
    Command(*common, "out=cpu.json").wait()
    with_gpus(on_two_ranks, *common, "out=gpu.json")
    cpu, gpu = (json.loads(Path(f"{name}.json").read_text()) for name in ("cpu", "gpu"))
    assert gpu["miou"] == pytest.approx(cpu["miou"], abs=0.1)


def scores(path):
    found = []
    json.loads(Path(path).read_text(), parse_float=lambda text: found.append(float(text)))
    return found


def test_check_embed_and_export(images, with_gpus):
    assert "cuda" in with_gpus(alone, "check", *images, *TINY, "data.workers=1")
    with_gpus(alone, "train", *images, *SMALL, "model=resnet18", "train.steps=2", "data.workers=1", "run.dir=run")
    with_gpus(alone, "embed", "run.dir=run", "data.workers=1", "out=gpu.npz")
    Command("embed", "run.dir=run", "train.precision=fp32", "out=cpu.npz").wait()
    gpu, cpu = (np.load(f"{name}.npz")["features"] for name in ("gpu", "cpu"))
    assert np.linalg.norm(gpu - cpu) < 0.03 * np.linalg.norm(cpu)
    Command("export", "run.dir=run", "out=backbone.safetensors").wait()
    assert load_file("backbone.safetensors")["conv1.weight"].shape == (64, 3, 3, 3)


def augmentation_errors(dtype):
    views = ViewsConfig(brightness=0.8, contrast=0.8, saturation=0.8, hue=0.5, blur_p=[0.5], solarize_p=[0.3])
    cpu, gpu = (augment.Augmenter(DataConfig(), views, torch.device(name), dtype) for name in ("cpu", "cuda"))
    assert augment._triton_kernels(torch.device("cuda"), dtype)
    errors = []
    for count, side in ((200, 5), (200, 32), (12, 224)):
        crops = torch.from_numpy(np.stack([texture(side, side, seed) for seed in range(count)]))
        keys = derive(np.arange(count))
        for table in (torch.from_numpy(draw(views, 0, keys).table()).to("cuda", dtype), None):
            errors.append(float((gpu(crops.cuda(), 0, keys, table).cpu() - cpu(crops, 0, keys)).abs().max()))
    return errors


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.float64, 1e-12)])
def test_augmentation_with_triton_and_without_equals_the_cpu(with_gpus, dtype, tolerance):
    assert all(error < tolerance for error in with_gpus(augmentation_errors, dtype))


def after_one_step(*overrides):
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    learner, steps = started_learner(config_of(*overrides), 2, "cuda")
    learner.step(*steps[0])
    return learner, steps[1]


def methods_that_wait():
    learners = {}
    for method in METHODS:
        learners[method] = after_one_step(*SMALL, *small(method), "optim.clip_norm=1")
        dist.destroy_process_group()
    torch.cuda.set_sync_debug_mode("error")
    waiting = {}
    for method, (learner, step) in learners.items():
        try:
            learner.step(*step)
        except RuntimeError:
            waiting[method] = traceback.format_exc(-3)
    return waiting


def test_a_step_never_waits_for_the_gpu(with_gpus):
    assert with_gpus(methods_that_wait) == {}


def places_around_an_offloaded_forward():
    learner, (batch, _) = after_one_step("distributed=fsdp", "distributed.cpu_offload=true")
    with learner.engine.evaluation():
        output = learner.engine(batch)["projections"]
    return output.device.type, {weight.to_local().device.type for weight in learner.method.parameters()}


def test_offloaded_shards_return_to_the_cpu(with_gpus):
    assert with_gpus(places_around_an_offloaded_forward) == ("cuda", {"cpu"})
