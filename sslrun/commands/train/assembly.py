"""Builds the objects that train and validate on one rank. `sslrun train` runs them, and `sslrun check` tries them."""

import os
from dataclasses import dataclass

import torch

from sslrun.checkpoint.best import BestRule
from sslrun.commands.train.diagnostics import best_rule, build_diagnostics
from sslrun.commands.train.images import build_loaders
from sslrun.commands.train.method import build_learner
from sslrun.commands.train.plan import Plan
from sslrun.commands.train.teacher import open_cache, teacher_scores
from sslrun.data.loading.loader import Loader
from sslrun.diagnostics.diagnostics import Diagnostics
from sslrun.runtime.precision import Precision
from sslrun.teacher.cache import chunk_format
from sslrun.teacher.cache_reader import StandInReader
from sslrun.teacher.encoder import TeacherEncoder
from sslrun.training.learner import Learner


@dataclass(frozen=True)
class Assembly:
    learner: Learner
    loaders: list[Loader]
    """The loader for training, and then the one for validation if there is any."""
    diagnostics: Diagnostics
    best_rule: BestRule


def assemble(plan: Plan, precision: Precision, cores: int, resumed: bool = False, trial: bool = False) -> Assembly:
    """Build this rank's objects, on all ranks together. Nothing is written but the teacher's cache.

    A `resumed` run does not read `model.weights`, because the caller will load a checkpoint. A `trial` builds no
    cache, and trains on stand-ins for its outputs.
    """
    config = plan.config
    choose_kernels(config.train.deterministic)
    loaders = build_loaders(config, plan.splits, precision, cores)
    encoder = None
    readers = {}
    if plan.teacher:
        encoder = TeacherEncoder(plan.teacher.spec, config.data, precision, loaders[0].workers)
    if encoder and config.teacher.cache_views:
        # This comes first, so that the teacher and the student never need memory together.
        if trial:
            for loader in loaders:
                loader.extras = StandInReader(chunk_format(encoder), config.views, precision.dtype)
        else:
            readers = open_cache(config, encoder, loaders)
    learner = build_learner(config, precision, resumed, plan.teacher)
    diagnostics = build_diagnostics(config, plan.patches, learner, *loaders)
    diagnostics.judge.caveat = plan.splits.overlap.caveat
    if encoder:
        diagnostics.teacher_scores = teacher_scores(plan, encoder, readers, diagnostics)
        diagnostics.judge.has_teacher = True
    return Assembly(learner, loaders, diagnostics, best_rule(config, diagnostics))


def choose_kernels(deterministic: bool) -> None:
    """Let cuDNN search for its fastest kernels, or allow only deterministic ones."""
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
