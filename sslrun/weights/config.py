from dataclasses import dataclass

from sslrun.data.images.pixel_format import PixelFormat
from sslrun.errors import UserError
from sslrun.models.config import ModelConfig
from sslrun.settings import Section, setting

CHECKPOINTS = ("newest", "best")


@dataclass
class NetworkRunConfig(Section):
    """Holds the `run` section of the commands that use a network and do not train it."""

    dir: str | None = setting(
        "The network comes from this run folder, or from this checkpoint folder of a run.", None, path=True
    )
    checkpoint: str = setting(
        "Take the run's newest checkpoint, or the one that was best in validation.", "newest", choices=CHECKPOINTS
    )


@dataclass
class NetworkChoice(Section):
    """Either `run.dir` or `model` is set. What is None in the preprocessing comes with the network."""

    run: NetworkRunConfig
    model: ModelConfig | None = None
    size: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    seed: int = 0
    """It initialises a model that has no weights."""
    pixel_format: PixelFormat | None = None
    """The backbone is built for its channels, and `mean` and `std` then have a value for each."""


@dataclass
class ExportConfig(Section):
    out: str = setting(
        "The export is written to this file, which ends in .safetensors, .pt, .pth or .onnx, "
        "or with `format=transformers` to this folder.",
        path=True,
    )
    format: str | None = setting(
        "The export is made for this library; null chooses by the file's suffix and the model.",
        None,
        choices=("torchvision", "timm", "transformers", "onnx"),
    )

    @property
    def is_onnx(self) -> bool:
        return self.out.lower().endswith(".onnx")

    @property
    def is_folder(self) -> bool:
        return self.format == "transformers"

    def check(self) -> None:
        if self.is_folder:
            if self.out.lower().endswith((".safetensors", ".pt", ".pth", ".onnx")):
                raise UserError(f"format=transformers writes a folder, and out={self.out!r} names a file.")
            return
        suffixes: list[str] = []
        if self.format != "onnx":
            suffixes += [".safetensors", ".pt", ".pth"]
        if self.format in (None, "onnx"):
            suffixes.append(".onnx")
        if not self.out.lower().endswith(tuple(suffixes)):
            message = f"out={self.out!r} must end in {' or '.join(suffixes)}"
            if self.format:
                message += f" for format={self.format}"
            raise UserError(f"{message}.\nOnly format=transformers writes a folder.")
