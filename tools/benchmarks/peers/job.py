"""What a peer is asked to train, and the parts that are the same for every peer."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset


@dataclass
class Window:
    """Which steps are timed: after a warm-up, whole bursts until `seconds` have passed."""

    warm_steps: int
    warm_seconds: float
    burst: int
    seconds: float

    def steps(self, device: str) -> Iterator[float | None]:
        """Advance it after each step. It gives None until the window is over, and then the steps a second."""

        def now() -> float:
            if device == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter()

        start, steps = time.perf_counter(), 1
        while steps < self.warm_steps or time.perf_counter() < start + self.warm_seconds:
            yield None
            steps += 1
        start, steps = now(), 0
        while steps < 2 or steps % self.burst or time.perf_counter() < start + self.seconds:
            yield None
            steps += 1
        yield steps / (now() - start)


@dataclass
class Job:
    config: dict[str, Any]
    """sslrun's, resolved."""
    device: str
    workers: int
    tuned: bool
    bf16: bool

    @property
    def batch_size(self) -> int:
        return self.config["train"]["batch_size"]

    @property
    def sizes(self) -> list[int]:
        size, views = self.config["data"]["size"], self.config["views"]
        return [size] * views["global_count"] + [round(size * 3 / 7)] * views["local_count"]

    def images(self, key: str = "path") -> "Images":
        return Images(sorted(Path(self.config["data"][key]).glob("*/*")), in_memory=self.sizes[0] <= 64)

    def endless(self, dataset: Dataset, count: int) -> DataLoader:
        """One long epoch, which spares a peer the restart of its workers."""
        order = torch.randint(count, (self.batch_size * 10_000,)).numpy()
        pin = self.tuned and self.device == "cuda"
        return DataLoader(dataset, self.batch_size, sampler=order, num_workers=self.workers, pin_memory=pin)

    def backbone(self) -> tuple[nn.Module, int]:
        """From torchvision or timm, and the width of its features."""
        import timm
        import torchvision

        name = self.config["model"]["name"]
        if name == "convnet":
            widths, layers = (3, 32, 64, 128, 256), nn.Sequential()
            for inputs, outputs, stride in zip(widths, widths[1:], (2, 2, 1, 2), strict=False):
                conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
                layers.append(nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)))
            return nn.Sequential(layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), widths[-1]
        if name == "vit_tiny":
            return timm.create_model("vit_tiny_patch16_224", num_classes=0, dynamic_img_size=True), 192
        network = torchvision.models.get_model(name)
        width, network.fc = network.fc.in_features, nn.Identity()
        if self.sizes[0] <= 64:
            network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        return network, width


class Images(Dataset):
    """Files in class folders. Small images are held as an array, as torchvision holds CIFAR-10."""

    def __init__(self, paths: list[Path], in_memory: bool) -> None:
        self._paths = paths
        self.labels = np.unique([path.parent.name for path in self._paths], return_inverse=True)[1]
        decoded = (np.asarray(Image.open(path).convert("RGB")) for path in paths)
        self.pixels = np.stack(list(decoded)) if in_memory else None
        self.transform: Any = None

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        if self.pixels is None:
            image = Image.open(self._paths[index]).convert("RGB")
        else:
            image = Image.fromarray(self.pixels[index])
        return self.transform(image) if self.transform else image, self.labels[index]


def trained_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
