"""lightly's transform and loss in a plain loop, on the settings of an sslrun config."""

import itertools
import os
import time

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # Or importing it contacts its server.

import torch
from lightly.loss import NTXentLoss
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from sslrun.config.schema import Config
from sslrun.run.method import build_method


def transform_of(config: Config) -> SimCLRTransform:
    views = config.views
    return SimCLRTransform(
        input_size=config.data.size,
        min_scale=views.global_scale[0],
        cj_prob=views.jitter_p,
        cj_bright=views.brightness,
        cj_contrast=views.contrast,
        cj_sat=views.saturation,
        cj_hue=views.hue,
        random_gray_scale=views.grayscale_p,
        gaussian_blur=views.blur_p[0],
    )


class Views(Dataset):
    def __init__(self, config: Config, paths: list[str], in_memory: bool) -> None:
        self._transform, self._paths = transform_of(config), paths
        self._images = [Image.open(path).convert("RGB") for path in paths] if in_memory else None

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> list[Tensor]:
        return self._transform(self._images[index] if self._images else Image.open(self._paths[index]).convert("RGB"))


def training_rate(
    config: Config, paths: list[str], workers: int, bf16: bool, channels_last: bool, seconds: float
) -> float:
    """Images a second, from the third step on."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    method = build_method(config)
    network = nn.Sequential(method.backbone, method.get_submodule("head")).to(memory_format=layout)
    criterion, optimizer = NTXentLoss(vars(config.loss)["temperature"]), torch.optim.AdamW(network.parameters(), 5e-3)
    batch_size = config.train.batch_size
    loader = DataLoader(Views(config, paths, in_memory=True), batch_size, True, num_workers=workers, drop_last=True)
    start = time.perf_counter()
    for step, views in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), -2):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            first, second = (network(view.contiguous(memory_format=layout)) for view in views)
        criterion(first.float(), second.float()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            start = time.perf_counter()
        elif step > 0 and time.perf_counter() - start > seconds:
            break
    return step * batch_size / (time.perf_counter() - start)
