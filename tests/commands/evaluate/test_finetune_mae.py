"""The protocols of published scores, as a user runs them: MAE's fine-tuning, and a probe on several blocks."""

import json
from pathlib import Path

import pytest
import torch

from sslrun.weights.network import Network
from tests.support import simulated_cuda
from tests.support.commands import Command, difference, metrics, refused, saved_state

VIT = ["model=vit_tiny", "model.width=16", "model.heads=2", "model.depth=2", "model.sincos=true", "data.size=16"]
MAE = ["eval=finetune_mae", "train.batch_size=12", "train.steps=6", "train.precision=fp64", "optim.lr=0.01"]


def evaluate(*arguments, out="scores.json"):
    output = Command("evaluate", "data.workers=0", *arguments, f"out={out}").wait()
    return json.loads(Path(out).read_text()) if Path(out).exists() else output


@pytest.fixture(scope="module")
def alone(images, tmp_path_factory):
    """Six steps, across the end of an epoch, in one process."""
    return evaluate(*images, *VIT, *MAE, out=tmp_path_factory.mktemp("tuned") / "scores.json")


def test_it_is_the_same_after_a_stop_on_other_ranks_engines_and_micro_batches(images, alone):
    common = [*images, *VIT, *MAE, "eval.dir=tuned"]
    first_part = ["train.stop_at=3", "distributed=fsdp", "distributed.nproc=2", "train.micro_batch_size=2"]
    assert "has stopped" in evaluate(*common, *first_part)
    Path("tuned/started_from.sha256").write_bytes(b"\xff damaged, which must not block it")
    scores = evaluate(*common, "distributed=sharded_ddp", "distributed.nproc=3", "data.workers=1")
    assert difference("tuned", alone["dir"]) < 1e-9 and scores["top1"] == alone["top1"]
    assert metrics("tuned", "train/loss")[-1] == pytest.approx(metrics(alone["dir"], "train/loss")[-1], abs=1e-9)


@simulated_cuda.required
@pytest.mark.slow
def test_two_gpus_equal_the_cpu_and_wait_in_no_step(images, alone):
    arguments = [*images, *VIT, *MAE, "data.workers=0", "eval.dir=gpu", "train.micro_batch_size=3"]
    for report in simulated_cuda.run("evaluate", *arguments, gpus=2):
        assert report.collectives["nccl alltoall_base_"] == 2 * 6
        assert [wait for wait in report.waits if 1 < wait.step < 6] == []
    assert difference("gpu", alone["dir"]) < 1e-9


def test_the_network_gets_the_settings_of_maes_fine_tuning(alone):
    (manifest,) = Path(alone["dir"]).glob("checkpoints/step-*6/manifest.json")
    model = json.loads(manifest.read_text())["config"]["model"]
    assert (model["pooling"], model["drop_path"], model["sincos"]) == ("mean", 0.1, False)
    # The class token's position is zero among the fixed ones.
    assert not torch.all(saved_state(alone["dir"])["model/backbone.pos_embed"][0, 0] == 0)


def test_a_network_without_tokens_is_told_which_key_to_drop(images):
    assert "Add eval.pooling=null" in refused(*images, "model=convnet", "data.size=16", *MAE, command="evaluate")


def test_a_probe_on_several_blocks_is_the_same_on_two_ranks(images):
    common = [*images, *VIT, "eval=linear", "eval.last_blocks=2", "eval.patch_mean=true", "eval.batch_size=8"]
    common += ["eval.augment=true", "eval.epochs=3", "eval.probe_batch_size=20"]
    scores = evaluate(*common)
    assert scores["dimensions"] == 3 * 16 and scores == evaluate(*common, "distributed.nproc=2")


@pytest.mark.parametrize(("model", "digest"), [("convnet", "2fb860af"), ("vit_tiny", "e61aee45")])
def test_a_finetuning_keeps_the_folder_that_the_third_release_gave_it(model, digest):
    def with_any_weights():
        Network.checksum = "0"  # Another version of torch may initialise them otherwise.

    keys = ["eval=finetune", f"model={model}", "model.width=64", "data.size=8", "data.fraction=0.01", "data.workers=0"]
    Command("evaluate", *keys, "train.batch_size=2", "train.stop_at=1", before=with_any_weights).wait()
    assert [folder.name for folder in Path("evaluations").iterdir()] == [f"{model}-finetune-{digest}"]


def test_a_finetuning_that_began_before_a_default_changed_reads_its_list_as_it_did(images):
    files = sorted(Path(images[1].removeprefix("data.path=")).glob("*/*"))
    Path("train.csv").write_text("".join(f"{file},{file.parent.name}\n" for file in files + files[:6]))
    keys = ["eval=finetune", "model=convnet", "model.width=4", "data.size=16", "train.batch_size=12", "train.steps=2"]
    keys += ["data=filelist", "data.path=train.csv", images[2]]
    evaluate(*keys, "data.repeated_rows=keep", "data.label_separator=none", "train.stop_at=1")
    (folder,) = Path().glob("scores-*")
    scores = evaluate(*keys)
    assert (scores["dir"], scores["images"]["train"]) == (str(folder.absolute()), 72)
    assert evaluate(*keys, "seed=1")["images"]["train"] == 66
