"""Builds the objects that train and validate on one rank. `sslrun train` runs them, and `sslrun check` tries them."""

import os
from dataclasses import dataclass

import torch

from sslrun.checkpoint.best import BestRule
from sslrun.commands.train.diagnostics import best_rule, build_diagnostics
from sslrun.commands.train.images import build_loaders
from sslrun.commands.train.method import build_learner
from sslrun.commands.train.patches import PatchPlan
from sslrun.config.schema import Config
from sslrun.data.loading.loader import Loader
from sslrun.data.splits import Splits
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.runtime.precision import Precision
from sslrun.training.learner import Learner


@dataclass(frozen=True)
class Assembly:
    learner: Learner
    loaders: list[Loader]
    """The loader for training, and then the one for validation if there is any."""
    diagnostics: Diagnostics
    best_rule: BestRule


def assemble(
    config: Config, splits: Splits, patches: PatchPlan, precision: Precision, cores: int, resumed: bool = False
) -> Assembly:
    """Build this rank's objects, on all ranks together and without writing anything.

    A `resumed` run does not read `model.weights`, because the caller will load a checkpoint.
    """
    choose_kernels(config.train.deterministic)
    learner = build_learner(config, precision, resumed)
    loaders = build_loaders(config, splits, precision, cores)
    diagnostics = build_diagnostics(config, patches, learner, *loaders)
    return Assembly(learner, loaders, diagnostics, best_rule(config, diagnostics))


def choose_kernels(deterministic: bool) -> None:
    """Let cuDNN search for its fastest kernels, or allow only deterministic ones."""
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
