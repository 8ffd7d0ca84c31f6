import dataclasses
import re

import pytest

from sslrun.commands.submit.config import ClusterConfig
from sslrun.config.parse import common_keys
from sslrun.config.vissl import ANSWERS, RECIPES
from sslrun.methods.registry import METHODS
from tests.support.commands import ROOT, refused

METHOD_OF = {"nce_loss_with_memory": "pirl", "deepclusterv2_loss": "deepcluster_v2", "ibot_loss": "ibot"}


@pytest.mark.parametrize(
    ("override", "answer"),
    [
        ("config.OPTIMIZER.num_epochs=10", "use train.epochs=10"),
        ("OPTIMIZER.NUM_EPOCHS=10", "use train.epochs=10"),
        ("+config.DATA.TRAIN.DATA_PATHS=[/images/train]", "use data.path=/images/train"),
        ("config.DATA.TRAIN.BATCHSIZE_PER_REPLICA=32", "32 times the number of ranks"),
        ("config.MODEL.SYNC_BN_CONFIG.CONVERT_BN_TO_SYNC_BN=True", "use distributed.sync_batchnorm=true"),
        ("config.MODEL.TRUNK.RESNETS.DEPTH=50", "use model=NAME"),
        ("config=pretrain/simclr/simclr_8node_resnet", "use recipe=simclr_imagenet_resnet50"),
        ("+config/pretrain/pirl/models=resnet50_w2", "use recipe=pirl_imagenet_resnet50"),
        ("config=pretrain/clusterfit/clusterfit_resnet_8gpu_imagenet", "use recipe=NAME"),
        ("config.LOSS.name=nce_loss_with_memory", "use loss=npid or pirl"),
        ("config.LOSS.nce_loss_with_memory.negative_sampling_params.num_negatives=64", "use loss.negatives=64"),
        ("config.LOSS.ibot_loss.center_momentum2=0.8", "use loss.center_momentum=0.8"),
        ("config.OPTIMIZER.use_larc=False", "leave it out; true would be optim.name=larc"),
        ("config.CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=-1", "use checkpoint.every_steps=null"),
        ("config.VERBOSE=True", "has no counterpart"),
    ],
)
def test_a_vissl_override_is_answered(override, answer):
    message = refused(override, "config.SEED_VALUE=3")
    assert answer in message and "use seed=3" in message


def test_the_answers_name_real_keys_and_are_in_the_manual():
    keys = {*common_keys(), *(f"cluster.{name}" for name in vars(ClusterConfig()))}
    page = (ROOT / "docs/vissl.md").read_text()
    for theirs, answer in ANSWERS.items():
        section, _, key = theirs.removeprefix("LOSS.").partition(".")
        own = {f"loss.{field.name}" for field in dataclasses.fields(METHODS[METHOD_OF.get(section, "simclr")].Config)}
        assert set(re.findall(r"\b[a-z]+\.[a-z_]+", answer)) <= keys | own
        assert f"`{key if section in METHOD_OF and key else theirs}`" in page
    assert all((ROOT / f"configs/recipe/{recipe}.yaml").exists() for recipe in RECIPES.values())
