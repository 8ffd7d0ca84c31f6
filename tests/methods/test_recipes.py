"""Every file in configs/recipe, as a user selects it."""

import math
import operator
import re

import pytest
import torch

from sslrun.commands.train.backbone import meta_backbone
from sslrun.commands.train.method import build_method, check_method
from sslrun.data.config import SMALL_IMAGE_SIDE, DataConfig
from sslrun.methods.registry import METHODS
from sslrun.models.build import build_backbone
from sslrun.models.config import ViTConfig
from sslrun.settings import editable_copy
from tests.support.commands import ROOT
from tests.support.methods import small
from tests.support.objects import config_of, started_learner

RECIPES = sorted(path.stem for path in ROOT.glob("configs/recipe/*.yaml"))
PUBLISHED = [name for name in RECIPES if not name.endswith("_cpu")]
VIT_SHAPES = {"vit_small": (384, 12), "vit_base": (768, 12), "vit_large": (1024, 24), "vit_huge": (1280, 32)}
# A ResNet cannot be narrowed, so `make test` steps only one.
HEAVY = {name for name in RECIPES if "resnet" in name} - {"simclr_cifar10_resnet18"}


def parts(recipe):
    """The method, the data set and the model."""
    return re.fullmatch(r"(.+)_(imagenet|cifar10)_(.+)", recipe).groups()


def shrink(config):
    """Only the sizes change: the kind of model, the optimizer and the views stay."""
    patch = 8
    if isinstance(config.model, ViTConfig):
        config.model.width, config.model.depth = 64, 2
        patch = config.model.patch_size
    if config.data.size > SMALL_IMAGE_SIDE:
        config.data.size, config.views.local_size = 4 * patch, 2 * patch


@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=pytest.mark.full if name in HEAVY else ()) for name in RECIPES]
)
def test_a_recipe_takes_a_step(recipe, images):
    method = parts(recipe)[0]
    heads = [override for override in small(method) if override.startswith(("loss.", "teacher."))]
    config = config_of(f"recipe={recipe}", *images[1:], *heads, "train.batch_size=4")
    assert config.loss.name == method
    check_method(config)
    config = editable_copy(config)
    shrink(config)
    learner, [step] = started_learner(config, 1)
    assert math.isfinite(learner.step(*step).loss) and learner.is_finite()


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_published_recipe_is_what_its_name_says_and_owes_nothing_to_the_size_defaults(recipe):
    method, data, model = parts(recipe)
    chosen = [f"recipe={recipe}", "data.path=images", "run.dir=run"]
    config = config_of(*chosen)
    assert config.loss.name == method and (config.data.size == 32) == (data == "cifar10")
    # Otherwise one of them would follow model.weights or the user's bands, and the other would not.
    assert (config.data.mean == DataConfig().mean) == (config.data.std == DataConfig().std)
    if model in VIT_SHAPES:  # A method's own default for the model must not win.
        backbone = meta_backbone(config)
        assert (backbone.feature_dim, len(backbone.units())) == VIT_SHAPES[model]
    else:
        assert config.model.name == model
    resized = config_of(*chosen, f"data.size={224 if data == 'cifar10' else 32}")
    assert resized.with_keys({"data.size": config.data.size}).stored() == config.stored()


def test_every_method_has_a_recipe_for_imagenet_and_one_for_a_cpu():
    # No paper stands behind loss=distill, so it has no published recipe.
    published = {method for method, data, _ in map(parts, PUBLISHED) if data == "imagenet"}
    assert published == set(METHODS) - {"probe", "distill"}
    assert {method for method, _, model in map(parts, RECIPES) if model == "cpu"} == set(METHODS) - {"probe"}


def test_the_manual_lists_the_published_recipes_with_the_scores_in_their_files():
    rows = re.findall(r"^\| `(\w+)` \|.*?\| (\d+) \|(.*?)\|", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE)
    assert sorted(recipe for recipe, _, _ in rows) == PUBLISHED
    for recipe, epochs, scores in rows:
        text = (ROOT / f"configs/recipe/{recipe}.yaml").read_text()
        published = re.search(r"^# Published, and not reproduced here: .*", text, re.MULTILINE)[0]
        assert re.findall(r"([\d.]+)%", published) == re.findall(r"[\d.]+", scores), recipe
        assert re.search(rf"^  epochs: {epochs}\b", text, re.MULTILINE), recipe


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("loss=moco_v3 model=vit_small", {"optim.name": "adamw", "optim.lr": 1.5e-4, "loss.temperature": 0.2}),
        ("loss=moco_v3 model=timm model.arch=vit_base_patch16_224", {"optim.name": "adamw", "loss.layers": 3}),
        ("loss=moco_v3 model=timm model.arch=resnet50", {"optim.name": "lars", "optim.lr": 0.3, "loss.layers": 2}),
        ("loss=moco_v3 model=vit_small optim.name=lars", {"optim.lr": 0.3, "optim.weight_decay": 1e-6}),
        ("loss=dino model=resnet50", {"optim.name": "sgd", "optim.lr": 0.03, "views.local_scale": [0.05, 0.14]}),
        ("loss=dino model=resnet50 optim.name=adamw", {"optim.lr": 5e-4, "optim.final_weight_decay": 0.4}),
        ("loss=dino model=resnet18 data.size=64", {"optim.name": "adamw", "views.global_scale": [0.4, 1.0]}),
        ("loss=swav", {"optim.lr": 0.6, "optim.warmup_fraction": 0.0, "loss.queue_length": 3840}),
        ("loss=swav train.batch_size=4096", {"optim.lr": 4.8, "optim.warmup_fraction": 0.1, "loss.queue_length": 0}),
    ],
)
def test_a_methods_defaults_follow_the_backbone_and_the_batch(arguments, expected):
    config = config_of("data=folder", "data.path=images", *arguments.split())
    assert {key: operator.attrgetter(key)(config) for key in expected} == expected


def test_an_adaptations_defaults_do_not_follow_the_backbone():
    torch.save(build_backbone(ViTConfig("vit_tiny", width=64, depth=1), 224).state_dict(), "vit.pth")
    arguments = ["data=folder", "data.path=images", "loss=moco_v3", "model.weights=vit.pth", "model.heads=1"]
    assert config_of(*arguments).loss.temperature == 1.0
    assert config_of(*arguments, "adapt=none").loss.temperature == 0.2


@pytest.mark.parametrize("in_backbone", [True, False])
def test_dinov2_can_start_from_the_mask_token_of_its_weights(in_backbone):
    token = torch.arange(64.0)[None]
    tensors = build_backbone(ViTConfig("vit_tiny", width=64, depth=1), 32).state_dict()
    torch.save(tensors | {"mask_token": token}, "vit.pth")
    keys = ["model.weights=vit.pth", "model.heads=1", "data.size=32", f"loss.mask_token_in_backbone={in_backbone}"]
    method = build_method(config_of("loss=dinov2", *keys))
    assert method.mask_token.flatten().tolist() == (token[0] * in_backbone).tolist()


@pytest.mark.parametrize("name", ["mask_token", "masked_embed", "patch_masking.masked_embed"])
def test_ibot_starts_from_the_mask_token_of_its_weights(name):
    """An adaptation freezes the token, so it could not be learned again."""
    token = torch.arange(64.0)[None]
    tensors = build_backbone(ViTConfig("vit_tiny", width=64, depth=1), 32).state_dict()
    torch.save(tensors | {name: token}, "vit.pth")
    method = build_method(config_of("loss=ibot", "model.weights=vit.pth", "model.heads=1", "data.size=32"))
    assert method.mask_token.flatten().tolist() == token[0].tolist()
