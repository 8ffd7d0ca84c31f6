"""Settings that keep any method quick, and which combinations CI tries."""

import dataclasses
import functools

import pytest

from sslrun.methods.registry import METHODS
from tests.support.teachers import small_teacher

_SMALL = {
    "hidden_dim": 16,
    "output_dim": 8,
    "predictor_dim": 4,
    "prototypes": 11,
    "directions": 9,
    "decoder_heads": 1,
    "predictor_width": 8,
    "predictor_depth": 1,
    "predictor_heads": 2,
    "target_blocks": 4,
    "target_scale": 0.175,
    "permutations": 7,
    "negatives": 23,
    "kmeans_iterations": 2,
    "queue_length": 17,
    "averaged_statistics": "true",
    # With five steps an epoch, each of these changes something within six steps.
    "queue_start_epochs": 0.4,
    "freeze_epochs": 0.5,
    "temperature_warmup_epochs": 1,
    "final_teacher_temperature": 0.07,
}
SMALL_VIT = ["model=vit_tiny", "model.width=64", "model.depth=2", "model.patch_size=4", "model.drop_path=0.3"]
ALWAYS = ("probe", "swav")

full = functools.partial(pytest.param, marks=pytest.mark.full)


def small(method, vit=False):
    """On the convnet, unless the method needs a ViT. With `vit` there is no BatchNorm anywhere."""
    values = _SMALL | ({"batch_norm": "false"} if vit else {})
    if method == "ibot":
        values["sinkhorn_iterations"] = 0  # The paper's centres, which are state.
    keys = [field.name for field in dataclasses.fields(METHODS[method].Config) if field.name in values]
    model = SMALL_VIT if vit or METHODS[method].needs_vit else ["model.width=4"]
    return [f"loss={method}", *(f"loss.{key}={values[key]}" for key in keys), *model, *teacher_of(method)]


def teacher_of(method):
    return small_teacher() if METHODS[method].needs_teacher else []


def for_every_method(options, always=ALWAYS, methods=None, never=()):
    """Pairs of a method and an option. CI tries all options on `always`, none on `never`, and one on each other."""

    def is_tried(method, has_its_turn):
        return method in always or (has_its_turn and method not in never)

    return [
        pytest.param(
            method,
            option,
            marks=() if is_tried(method, place == number % len(options)) else pytest.mark.full,
        )
        for number, method in enumerate(methods or METHODS)
        for place, option in enumerate(options)
    ]
