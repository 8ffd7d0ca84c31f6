"""Each of these ends with status 2 before any rank starts, names the cause and writes nothing."""

import os
from pathlib import Path

import pytest

from sslrun.launch.local import LocalRanks
from tests.support.commands import refused
from tests.support.images import write_image

CASES = {
    "train.batchsize=8": "Did you mean train.batch_size?",
    "+train.batchsize=8": "Did you mean train.batch_size?",
    "++train.batchsize=8": "Did you mean train.batch_size?",
    "+trian.epochs=8": "Did you mean train.epochs?",
    "trian.epochs=8": "Did you mean train.epochs?",
    "train.lr=0.1": "Did you mean optim.lr?",
    "epochs=3": "Did you mean train.epochs?",
    "sede=3": "Did you mean seed?",
    "loss.temprature=1": "Did you mean loss.temperature?",
    "++loss.temprature=1": "Did you mean loss.temperature?",
    "model=resnet18 model.width=3": "The keys of model are: name, weights, in_channels, rgb_channels, stem",
    "model=resnet19": "Did you mean resnet18?",
    "modle=resnet18": "Did you mean model?",
    "loss=SimCLR": "Did you mean simclr?",
    "distributed=sharded": "Did you mean sharded_ddp?",
    "recipe=simclr_cifar": "Did you mean simclr_cifar10_cpu?",
    "optim.name=adam": "Did you mean adamw?",
    "model.name=vgg": "The options are: convnet",
    "train.precision=bf61": "Did you mean bf16?",
    "train.precision=16": "The options are: auto",
    "train.epochs=ten": "train.epochs=ten must be a whole number",
    "train.epochs=2.6": "such as 3",
    "train.epochs=true": "must be a whole number",
    "train.epochs=null": "must be a whole number",
    "train.compile=2": "must be true or false",
    "data.size=big": "data.size=big must be a whole number",
    "train=5": "train is a section",
    "train.epochs=0": "it must be at least 1",
    "loss.temperature=0": "it must be above 0",
    "optim.lr=nan": "must be a number",
    "optim.lr=inf": "must be smaller",
    "seed=-1": "at least 0",
    "views.blur_p=[0.5,2]": "at least 0 and at most 1",
    "views.global_scale=[1,0.3]": "must be [low,high]",
    "data.mean=[0.5]": "a list of 3 numbers",
    "distributed.reduce_buffer_size=-2": "at least -1",
    "~loss.temperature": "loss.temperature needs a value",
    "optim.lr=${nothing}": "optim.lr: Interpolation key 'nothing' not found",
    "optim.lr=1,2": "--multirun",
    "epochs": "Write key=value",
    "run.dir=": "Is a shell variable unset?",
    "run.dir=photos/a.png/run": "is not a folder that you can write to",
    "-m run.dir=photos/a.png/sweep": "Check run.dir",
    "run.dir=project": "config.yaml would be overwritten",
    "--config-dir nowhere": "not found",
    "--experimental-rerun=x.pickle": "would load a pickle",
    "data.path=photos": "Add data=folder",
    "data=folder": "needs data.path",
    "data=folder data.path=fotos": "does not exist. Did you mean photos?",
    "data=folder data.path=project": "holds no images",
    "data=folder data.path=photos/a.png": "is a file",
    "data=folder data.path=photos data.val_path=nowhere": "data.val_path: the folder",
    "data=folder data.path=photos": "3 training images, fewer than train.batch_size=256.\nTry train.batch_size=3",
    "data=folder data.path=broken train.batch_size=2": "none of the sampled images is readable",
    "distributed.nproc=3 train.batch_size=128": "Try train.batch_size=129",
    "train.batch_size=128 train.micro_batch_size=50": "Try train.micro_batch_size=32",
    "distributed.nnodes=2": "sslrun submit",
    "distributed.device=cuda": "torch finds no GPU",
    "distributed.cpu_offload=true": "distributed.cpu_offload does not work with distributed=ddp",
    "distributed=sharded_ddp distributed.shard_ranks=2": "shard_ranks does not work with distributed=sharded_ddp",
    "distributed=fsdp distributed.nproc=4 distributed.shard_ranks=3": "does not divide the 4 ranks (distributed.nproc",
    "distributed.static_graph=true distributed.find_unused_parameters=true": "static_graph=true says",
    "model=vit_tiny data.size=28 model.patch_size=16": "data.size=28 is not a multiple of model.patch_size=16",
    "model=vit_tiny data.size=64 views.local_count=1 views.local_size=4": "is below model.patch_size=8",
    "loss=mae model=convnet": "needs one of sslrun's ViTs",
    "views.global_count=1": "loss=simclr needs 2 views",
}


@pytest.mark.parametrize(("arguments", "expected"), CASES.items(), ids=CASES)
def test_refused(arguments, expected):
    for name in "abc":
        write_image(Path(f"photos/{name}.png"))
    for path in map(Path, ("project/config.yaml", "broken/a.jpg", "broken/b.jpg")):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    message = refused(*arguments.split(), before=lambda: setattr(LocalRanks, "start", None))
    assert expected in message and message.count("\n") <= 8
    assert sorted(os.listdir()) == ["broken", "photos", "project"] and os.listdir("project") == ["config.yaml"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("train:\n  epoch: 3\n", "Did you mean train.epochs?"), ("train:\n\tepochs: 3\n", "line 3")],
)
def test_a_slip_in_the_users_own_recipe(text, expected):
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/own.yaml").write_text("# @package _global_\n" + text)
    assert expected in refused("--config-dir", "mine", "recipe=own")


def test_an_unknown_command():
    assert "Did you mean train?" in refused(command="trian")


@pytest.mark.parametrize(("encoding", "expected"), [("utf-8", "# @package _global_"), ("utf-16", "Save it as UTF-8")])
def test_a_recipe_without_its_header_or_in_utf_16(encoding, expected):
    Path("mine/recipe").mkdir(parents=True)
    Path("mine/recipe/own.yaml").write_text("train:\n  epochs: 3\n", encoding)
    assert expected in refused("--config-dir", "mine", "recipe=own")
