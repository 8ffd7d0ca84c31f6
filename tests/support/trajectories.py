"""A few steps of a published recipe at reduced size, from weights and views that depend on nothing but their names.

tests/methods/authors_steps has what the authors' own programs gave for the same weights and views.
"""

from unittest import mock

import numpy as np
import torch

from sslrun.commands.train.method import build_learner
from sslrun.data.batch import Batch
from sslrun.models.resnet import ResNet
from sslrun.runtime import comm
from sslrun.schedules import Progress
from sslrun.seeding import derive, keyed_uniform
from tests.support.objects import config_of, precision_of

IMAGENET_IMAGES = 1_281_167
BATCH_SIZE = 8
RESNET_SIDES = (32, 16)

_VIT = "data.size=80 model.width=32 model.heads=2 model.depth=4"
_HEAD = "loss.hidden_dim=24 loss.output_dim=12"
_MULTI_CROP = f"{_VIT} {_HEAD} views.local_size=32 loss.prototypes=20"
SIZES = {
    "barlow_twins_imagenet_resnet50": _HEAD,
    "dino_imagenet_vit_small": _MULTI_CROP,
    "dinov2_imagenet_vit_large": f"{_MULTI_CROP} loss.koleo_group_size=4",
    "mae_imagenet_vit_base": f"{_VIT} loss.decoder_heads=2 loss.decoder_depth=1",
    "moco_v3_imagenet_resnet50": _HEAD,
    "moco_v3_imagenet_vit_base": f"{_VIT} {_HEAD}",
    # With a narrower head, each of its steps would multiply the rounding errors by a hundred.
    "simsiam_imagenet_resnet50": "loss.hidden_dim=128 loss.output_dim=512 loss.predictor_dim=128",
    "swav_imagenet_resnet50": f"{_HEAD} loss.prototypes=20",
    "vicreg_imagenet_resnet50": _HEAD,
}
"""The only overrides of each recipe."""


class NarrowResNet(ResNet):
    """Its stages have a sixteenth of the channels, and one block each but the third, which has two."""

    def __init__(self, config, image_size):
        super().__init__(config, image_size)
        self.feature_dim //= 16

    def _make_layer(self, block, planes, blocks, *arguments, **options):
        return super()._make_layer(block, planes // 16, 2 if blocks == 6 else 1, *arguments, **options)


def reduced_config(recipe, *overrides):
    return config_of(f"recipe={recipe}", "data.path=.", "train.precision=fp64", *SIZES[recipe].split(), *overrides)


def reduced_learner(config, device="cpu"):
    """Its batch is small, and its learning rate is still that of the recipe's batch."""
    config = config.with_keys({"train.batch_size": BATCH_SIZE})
    with mock.patch("sslrun.models.resnet.ResNet", NarrowResNet):
        return build_learner(config, precision_of(config, device))


def noise(name, shape):
    """Uniform between -1 and 1."""
    return torch.from_numpy(2 * keyed_uniform(np.array(0), name, int(np.prod(shape))) - 1).view(shape)


def seeded_weight(name, shape):
    """A teacher's weights are its student's. Norms, biases and tokens are far from their usual start, so all count."""
    name = name.removeprefix("teacher.")
    values = noise(name, shape)
    if name == "prototypes.weight":
        return torch.nn.functional.normalize(values, dim=1)
    if name.endswith((".gain", ".gamma")) or (len(shape) == 1 and name.endswith(".weight")):
        return 1 + 0.3 * values
    if name.endswith(".weight"):
        return values * (3 / values[0].numel()) ** 0.5
    return 0.2 * values


def seed_weights(learner):
    names = dict(learner.method.named_parameters())
    for name, shard in learner.engine.model_state().items():
        if name in names:
            rows = seeded_weight(name, shard.shape)[shard.start :][: len(shard.tensor)]
            shard.tensor.detach().copy_(rows)


def seeded_step(config, step):
    """This rank's share of the step's batch, and the step's place in the recipe's whole schedule on ImageNet."""
    sides = config.views.sizes(config.data.size)
    if config.model.name == "resnet50":
        sides = [RESNET_SIDES[view >= config.views.global_count] for view in range(config.views.count)]
    views = []
    for view, side in enumerate(sides):
        # Each image has colours of its own, or its features would be nearly those of all others.
        colours = noise(f"colours {step}", (BATCH_SIZE, 3, 1, 1))
        views.append(comm.own_rows(colours + noise(f"view {step} {view}", (BATCH_SIZE, 3, side, side))))
    indices = comm.own_rows(np.arange(BATCH_SIZE))
    batch = Batch(views, torch.zeros(len(indices), dtype=torch.int64), indices, derive(step, indices))
    steps_per_epoch = IMAGENET_IMAGES // config.train.batch_size
    return batch, Progress(step, config.train.total_steps(steps_per_epoch), steps_per_epoch)


def whole_weights(learner):
    """The method's parameters, put together from all ranks' shards."""
    state = learner.engine.model_state()
    weights = {}
    for name, _ in learner.method.named_parameters():
        shard = state[name]
        weight = shard.tensor.new_zeros(shard.shape)
        if shard.write:
            weight[shard.start :][: len(shard.tensor)] = shard.tensor.detach()
        weights[name] = comm.sum_(weight)
    return weights


def update_statistics(name, weight):
    """The length of the way from the seeded weight, and its component along a random direction."""
    update = weight.detach() - seeded_weight(name, weight.shape)
    direction = noise(f"direction {name}", weight.shape)
    return [update.norm().item(), (update * direction).sum().item() / direction.norm().item()]


def root_mean_square(weight):
    return weight.detach().square().mean().sqrt().item()
