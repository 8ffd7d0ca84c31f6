"""lightly's transforms, heads and losses in a plain loop.

Untuned, it has the settings of lightly's examples: fp32, one pass for each view, SGD for SimCLR and Adam for DINO.
Tuned, it has bf16, channels_last, one pass for each size of view, a fused optimizer, pinned memory and cuDNN's search.
"""

import copy
import time
from typing import Any

import timm  # noqa: F401 - Imported once for all forks.
import torch
import torch.nn.functional as F
from lightly.loss import DINOLoss, NTXentLoss
from lightly.models.modules import DINOProjectionHead, SimCLRProjectionHead
from lightly.models.utils import update_momentum
from lightly.transforms import DINOTransform, SimCLRTransform
from lightly.transforms.utils import IMAGENET_NORMALIZE
from lightly.utils.benchmarking import knn_predict
from torch import Tensor, nn
from torch.utils.data import DataLoader

from tools.benchmarks.peers.job import Images, Job, Window, trained_parameters


def transform_of(config: dict[str, Any]) -> Any:
    """With the settings of an sslrun config."""
    size, views = config["data"]["size"], config["views"]
    if config["loss"]["name"] == "dino":
        # Its colours, blur and solarization default to the paper's, as ours do above 64 pixels.
        return DINOTransform(
            global_crop_size=size,
            global_crop_scale=tuple(views["global_scale"]),
            local_crop_size=round(size * 3 / 7),
            local_crop_scale=tuple(views["local_scale"]),
            n_local_views=views["local_count"],
        )
    return SimCLRTransform(
        input_size=size,
        min_scale=views["global_scale"][0],
        cj_prob=views["jitter_p"],
        cj_bright=views["brightness"],
        cj_contrast=views["contrast"],
        cj_sat=views["saturation"],
        cj_hue=views["hue"],
        random_gray_scale=views["grayscale_p"],
        gaussian_blur=views["blur_p"][0],
    )


class Learner:
    def __init__(self, job: Job) -> None:
        self._job, loss = job, job.config["loss"]
        self._layout = torch.channels_last if job.tuned else torch.contiguous_format
        torch.backends.cudnn.benchmark = job.tuned
        self.backbone, width = job.backbone()
        dino, widths = loss["name"] == "dino", (width, loss["hidden_dim"], loss["output_dim"])
        head = DINOProjectionHead(*widths, loss["prototypes"]) if dino else SimCLRProjectionHead(*widths)
        self.student = nn.Sequential(self.backbone, head).to(job.device).to(memory_format=self._layout)
        self._teacher = None
        if dino:
            self._teacher = nn.Sequential(copy.deepcopy(self.backbone), DINOProjectionHead(*widths, loss["prototypes"]))
            self._teacher.to(job.device).requires_grad_(False)
        self._criterion = (DINOLoss(loss["prototypes"]) if dino else NTXentLoss(loss["temperature"])).to(job.device)
        optimizer = torch.optim.Adam if dino else torch.optim.SGD
        self._optimizer = optimizer(self.student.parameters(), lr=0.001 if dino else 0.06, fused=job.tuned or None)

    def step(self, views: list[Tensor]) -> None:
        views = [view.to(self._job.device, non_blocking=self._job.tuned) for view in views]
        if self._teacher is None:
            loss = self._criterion(*self._outputs(self.student, views))
        else:
            update_momentum(self.student, self._teacher, 0.996)
            loss = self._criterion(self._outputs(self._teacher, views[:2]), self._outputs(self.student, views), epoch=0)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _outputs(self, network: nn.Module, views: list[Tensor]) -> list[Tensor]:
        if not self._job.tuned:
            return [network(view) for view in views]
        groups = [torch.cat(group).contiguous(memory_format=self._layout) for group in (views[:2], views[2:]) if group]
        with torch.autocast(self._job.device, torch.bfloat16, enabled=self._job.bf16):
            return [part for group in groups for part in network(group).float().split(len(views[0]))]


def speed(job: Job, window: Window) -> dict[str, float]:
    learner, images = Learner(job), job.images()
    images.transform = transform_of(job.config)
    if job.device == "cuda":  # Or the workers would fill their queues while the kernels load.
        learner.step([torch.randn(job.batch_size, 3, size, size) for size in job.sizes])
    clock = window.steps(job.device)
    for views, _ in job.endless(images, len(images)):
        learner.step(views)
        if rate := next(clock):
            return {"rate": rate * job.batch_size, "parameters": trained_parameters(learner.student)}
    raise RuntimeError("The loader ended before the window.")


def quality(job: Job, target: float, limit_s: float) -> dict[str, float]:
    """Whole epochs until kNN reaches `target` or the training has taken `limit_s`. Scoring is not timed."""
    learner, train, test = Learner(job), job.images(), job.images("val_path")
    train.transform = transform_of(job.config)
    loader = DataLoader(train, job.batch_size, shuffle=True, drop_last=True, num_workers=job.workers)
    result = {"epochs": 0, "seconds": 0.0, "knn": 0.0}
    while result["knn"] < target and result["seconds"] < limit_s:
        start = time.perf_counter()
        for views, _ in loader:
            learner.step(views)
        float(next(learner.student.parameters()).detach().sum())  # Waits for a GPU.
        seconds, knn = result["seconds"] + time.perf_counter() - start, _knn(learner.backbone, train, test, job.device)
        result = {"epochs": result["epochs"] + 1, "seconds": seconds, "knn": max(knn, result["knn"])}
    return result


@torch.no_grad()
def _knn(backbone: nn.Module, train: Images, test: Images, device: str) -> float:
    """With sslrun's k and temperature."""
    mean, std = (torch.tensor(IMAGENET_NORMALIZE[key], device=device) for key in ("mean", "std"))

    def features(images: Images) -> list[Tensor]:
        parts = torch.from_numpy(images.pixels).to(device).split(500)
        return [F.normalize(backbone(((part / 255 - mean) / std).permute(0, 3, 1, 2))) for part in parts]

    backbone.eval()
    bank, labels = torch.cat(features(train)).T, torch.from_numpy(train.labels).to(device)
    votes = [knn_predict(part, bank, labels, int(labels.max()) + 1, 20, 0.07)[:, 0] for part in features(test)]
    backbone.train()
    return 100 * float((torch.cat(votes).cpu().numpy() == test.labels).mean())
