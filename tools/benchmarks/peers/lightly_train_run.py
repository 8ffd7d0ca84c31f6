"""Distils DINOv2-S into the convnet with lightly-train, and prints the seconds that its `pretrain` took.

The argument is JSON. Both networks go in through lightly-train's interface for custom models, because it would give
its own teachers the student's size.
"""

import json
import sys
import time
from collections import OrderedDict
from typing import Any

import lightly_train
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn


class Student(nn.Module):
    """It is sslrun's convnet, with the same names for its tensors."""

    def __init__(self) -> None:
        super().__init__()
        widths = (3, 32, 64, 128, 256)
        self.layers = nn.Sequential()
        for inputs, outputs, stride in zip(widths, widths[1:], (2, 2, 1, 2), strict=False):
            conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            layer = OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))
            self.layers.append(nn.Sequential(layer))
        self.to(memory_format=torch.channels_last)

    def forward_features(self, images: Tensor) -> dict[str, Tensor]:
        return {"features": self.layers(images)}

    def forward_pool(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"pooled_features": outputs["features"].mean(dim=(2, 3), keepdim=True)}

    def feature_dim(self) -> int:
        return 256

    def get_model(self) -> nn.Module:
        return self.layers


class Teacher(nn.Module):
    def __init__(self, weights: str, size: int, device: str) -> None:
        super().__init__()
        self._size = size
        # The fused kernel is the slower one on a CPU, as sslrun has found for itself.
        timm.layers.set_fused_attn(device != "cpu")
        self.vit = timm.create_model("vit_small_patch14_dinov2", img_size=size, num_classes=0)
        # This resizes the positions once, with antialiasing.
        self.vit.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(load_file(weights), self.vit))

    def forward_features(self, images: Tensor) -> dict[str, Tensor]:
        tokens = self.vit.forward_features(F.interpolate(images, self._size, mode="bilinear"))
        return {"features": tokens[:, 1:].mT.unflatten(2, self.vit.patch_embed.grid_size), "cls_token": tokens[:, 0]}

    def forward_pool(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"pooled_features": outputs["cls_token"][:, :, None, None]}

    def feature_dim(self) -> int:
        return self.vit.embed_dim

    def get_model(self) -> nn.Module:
        return self.vit


def main(job: dict[str, Any]) -> None:
    student = Student()
    teacher = Teacher(job["teacher"], job["teacher_size"], job["device"])
    start = time.perf_counter()
    lightly_train.pretrain(
        out=job["out"],
        data=job["images"],
        model=student,
        method="distillation",
        method_args={"teacher": teacher},
        transform_args={"image_size": (job["size"], job["size"])},
        epochs=job["epochs"],
        batch_size=job["batch_size"],
        accelerator=job["device"],
        devices=1,
        precision={"bf16": "bf16-mixed", "fp32": "32-true"}[job["precision"]],
    )
    seconds = time.perf_counter() - start
    save_file({name: tensor.cpu().contiguous() for name, tensor in student.state_dict().items()}, job["student"])
    print(json.dumps({"seconds": seconds, "version": lightly_train.__version__}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
