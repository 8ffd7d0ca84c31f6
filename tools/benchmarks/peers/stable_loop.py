"""stable-pretraining's transforms, forward functions and losses under Lightning, with bf16 and `make_it_fast`.

Its default callbacks and loggers are off.
"""

import logging
from typing import Any

import lightning
import stable_pretraining as spt
from stable_pretraining import forward
from stable_pretraining.backbone.nn_modules import L2Norm
from stable_pretraining.callbacks.factories import _DEFAULT_CALLBACK_REGISTRY
from stable_pretraining.data import transforms
from torch import nn

from tools.benchmarks.peers.job import Job, Window, trained_parameters


def _view(job: Job, number: int) -> Any:
    data, views = job.config["data"], job.config["views"]
    blur, solarize = (views[key][min(number, len(views[key]) - 1)] for key in ("blur_p", "solarize_p"))
    size, scale = job.sizes[number], views["global_scale" if number < 2 else "local_scale"]
    return transforms.Compose(
        transforms.RGB(),
        transforms.RandomResizedCrop((size, size), scale=tuple(scale)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(*(views[key] for key in ("brightness", "contrast", "saturation", "hue", "jitter_p"))),
        transforms.RandomGrayscale(views["grayscale_p"]),
        *([transforms.PILGaussianBlur(views["blur_sigma"], blur)] if blur else []),
        *([transforms.RandomSolarize(128, solarize)] if solarize else []),
        transforms.ToImage(mean=data["mean"], std=data["std"]),
    )


class _Resizing(nn.Module):
    """Its DINO passes local views the argument of a Hugging Face ViT, which timm's does not need."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Any, interpolate_pos_encoding: bool = False) -> Any:
        return self.backbone(images)


def _module(job: Job) -> Any:
    (backbone, width), loss = job.backbone(), job.config["loss"]
    hidden, output = loss["hidden_dim"], loss["output_dim"]
    optim = {"optimizer": {"type": "AdamW", "lr": 0.001}, "scheduler": {"type": "ConstantLR"}}
    if loss["name"] == "simclr":
        head = nn.Sequential(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.ReLU(True), nn.Linear(hidden, output))
        criterion = spt.losses.NTXEntLoss(loss["temperature"])
        return spt.Module(backbone=backbone, projector=head, forward=forward.simclr, simclr_loss=criterion, optim=optim)
    head = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU())
    head.extend([nn.Linear(hidden, output), L2Norm(), nn.Linear(output, loss["prototypes"], False)])
    return spt.Module(
        backbone=spt.TeacherStudentWrapper(_Resizing(backbone)),
        projector=spt.TeacherStudentWrapper(head),
        forward=forward.dino,
        dino_loss=spt.losses.DINOv1Loss(),
        optim=optim,
    )


class _Timer(lightning.Callback):
    def __init__(self, job: Job, window: Window) -> None:
        self._clock, self.rate = window.steps(job.device), 0.0

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self.rate = self.rate or next(self._clock) or 0.0
        trainer.should_stop = bool(self.rate)


def speed(job: Job, window: Window) -> dict[str, float]:
    _DEFAULT_CALLBACK_REGISTRY.clear()  # `spt.set` cannot turn off the hardware monitor.
    spt.set(verbose="ERROR")
    logging.disable(logging.INFO)
    spt.make_it_fast(verbose=False)
    views = {f"{'global' if number < 2 else 'local'}_{number}": _view(job, number) for number in range(len(job.sizes))}
    images, module, timer = job.images(), _module(job), _Timer(job, window)
    transform = transforms.MultiViewTransform(views if job.config["loss"]["name"] == "dino" else list(views.values()))
    dataset = spt.data.FromTorchDataset(images, ["image", "label"], transform)
    lightning.Trainer(
        accelerator=job.device,
        devices=1,
        precision="bf16-mixed" if job.bf16 else "32-true",
        max_epochs=1,
        callbacks=[timer, *([spt.TeacherStudentCallback()] if job.config["loss"]["name"] == "dino" else [])],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0,
    ).fit(module, job.endless(dataset, len(images)))
    return {"rate": timer.rate * job.batch_size, "parameters": trained_parameters(module)}
