"""With FSDP only rank 0 holds the whole model, on the host, and the initial weights are those of one process."""

import copy
import ctypes
import gc
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from sslrun.commands.train.backbone import meta_backbone
from sslrun.commands.train.method import build_learner, build_method
from sslrun.engines.build import build_engine
from sslrun.engines.config import DistributedConfig
from sslrun.errors import UserError
from sslrun.models.placeholders import placeholder_weights
from sslrun.runtime import comm
from sslrun.runtime.hardware import return_freed_memory
from sslrun.runtime.precision import Precision
from tests.support import simulated_cuda
from tests.support.commands import SMALL
from tests.support.methods import small
from tests.support.objects import assert_same, config_of, precision_of
from tests.support.ranks import on_ranks


def whole_state(config):
    method = build_learner(config, precision_of(config)).method
    return {name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in method.state_dict().items()}


@pytest.mark.parametrize(
    "model", ["", pytest.param("model=torchvision model.arch=shufflenet_v2_x0_5", marks=pytest.mark.slow)]
)
def test_the_initial_weights_are_those_of_one_process(images, model):
    settings = small("moco_v2", vit=True)
    if model:
        settings = [setting for setting in settings if not setting.startswith("model")] + model.split()
    config = config_of(*images, *SMALL, *settings, "distributed=fsdp")
    torch.manual_seed(config.seed)
    expected = dict(build_method(config).state_dict())
    assert_same(on_ranks(2, whole_state, config), [expected] * 2)


class Awkward(nn.Module):
    """Does all that the meta device would refuse or lose."""

    def __init__(self):
        super().__init__()
        self.first, self.transposed, self.tied = (nn.Linear(6, 6) for _ in range(3))
        self.tied.weight = self.first.weight
        with torch.no_grad():
            self.transposed.weight.copy_(self.first.weight.T)
            assert self.first(torch.ones(6)).isfinite().all()
        self.teacher = copy.deepcopy(self.first).requires_grad_(False)
        self.register_buffer("unsaved", self.first.weight.detach().sum(dim=0), persistent=False)
        self.derived = {"rows": [self.first.weight.detach().clone().T]}
        self.views = (nn.Linear(6, 6).weight.detach(), nn.Linear(6, 6).weight.detach())
        noise = torch.randn(6)
        self.add_noise = lambda rows: rows + noise

    def forward(self, rows):
        rows = self.tied(self.transposed(self.first(rows))) + self.teacher(rows)
        return self.add_noise(rows @ self.derived["rows"][0] @ self.views[0] @ self.views[1] + self.unsaved)


def awkward_output(rows):
    torch.manual_seed(0)
    with placeholder_weights(enabled=comm.rank() > 0):
        network = Awkward()
    assert all(type(weight) is nn.Parameter for weight in network.parameters())
    engine = build_engine(network, DistributedConfig(name="fsdp"), Precision("fp32", torch.device("cpu")))
    with engine.evaluation():
        return engine(rows)


def test_a_constructor_that_reads_its_weights_gives_the_same_network_on_all_ranks():
    rows = torch.randn(3, 6)
    torch.manual_seed(0)
    assert_same(on_ranks(2, awkward_output, rows), [Awkward()(rows).detach()] * 2)


def size_of(method):
    return sum(4 * weight.numel() for weight in method.parameters())


def device_peak_over_model(config):
    method = build_learner(config, precision_of(config, simulated_cuda.device())).method
    return simulated_cuda.counters.peak_bytes / size_of(method)


@pytest.mark.parametrize(("offload", "share"), [(False, 0.5), pytest.param(True, 0, marks=pytest.mark.slow)])
def test_a_device_holds_its_shards_and_one_unit(images, offload, share):
    options = ["model.depth=8", "distributed=fsdp", f"distributed.cpu_offload={offload}"]
    config = config_of(*images, *SMALL, *small("dino", vit=True), *options)
    for peak in simulated_cuda.on_gpus(2, device_peak_over_model, config):
        assert share < peak < share + 0.1


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def restart_peak_memory():
    """A fork inherits the free blocks of earlier tests. They are resident, so filling them would not count."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This lowers the peak to what is resident now.
    return peak_memory()


def host_peak_over_model(config, warm_up):
    return_freed_memory()
    meta_backbone(warm_up)
    build_learner(warm_up, precision_of(warm_up))
    before = restart_peak_memory()
    meta_backbone(config)
    method = build_learner(config, precision_of(config)).method
    return (peak_memory() - before) / size_of(method)


@pytest.mark.slow
def test_only_the_first_rank_has_a_librarys_whole_model_in_its_memory(images):
    pytest.importorskip("timm")
    common = [*images, *SMALL, "loss=byol", "loss.hidden_dim=16", "distributed=fsdp", "model=timm"]
    config = config_of(*common, "model.arch=vit_small_patch16_224")
    first, *others = on_ranks(4, host_peak_over_model, config, config_of(*common, "model.arch=test_vit"))
    assert first > 0.8
    assert max(others) < 0.45  # A quarter is the rank's shard.


def refusal_by_the_plan(config):
    with pytest.raises(UserError) as refusal:
        meta_backbone(config)
    return str(refusal.value)


@pytest.mark.slow
def test_every_rank_that_makes_the_plan_hears_what_the_first_ranks_trial_found(images):
    model = ["model=torchvision", "model.arch=vit_b_16", "data.size=32"]
    config = config_of(*images, "loss=dino", *model, "views.local_size=16", "distributed=fsdp")
    for message in on_ranks(2, refusal_by_the_plan, config):
        assert "cannot take images of 16 pixels" in message
