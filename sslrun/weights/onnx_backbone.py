"""Runs an ONNX export as a torch module."""

from pathlib import Path

import torch
from torch import Tensor, nn

from sslrun.errors import UserError, brief
from sslrun.weights.preprocessing import Preprocessing
from sslrun.weights.sidecar import damaged_sidecar


class OnnxBackbone(nn.Module):
    """Maps images [n, channels, size, size] to [n, feature_dim] in onnxruntime, on the CPU and without gradient."""

    def __init__(self, path: Path, preprocessing: Preprocessing) -> None:
        super().__init__()
        try:
            import onnxruntime
        except ImportError:
            raise UserError("Loading an ONNX export needs onnxruntime.\nInstall it: pip install onnxruntime") from None
        try:
            self._session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's types extend nothing else.
            raise UserError(f"onnxruntime cannot load {str(path)!r}: {brief(error)}\nCopy it again.") from None
        self.in_channels = preprocessing.channel_count
        size = preprocessing.size
        self._image_shape = [self.in_channels, size, size]
        inputs = {node.name: node.shape[1:] for node in self._session.get_inputs()}
        outputs = {node.name: node.shape[1:] for node in self._session.get_outputs()}
        if inputs != {"images": self._image_shape} or "features" not in outputs:
            raise damaged_sidecar(
                path, f"it has size {size} and {self.in_channels} channels, and the graph maps {inputs} to {outputs}"
            )
        self.feature_dim = outputs["features"][0]

    def forward(self, images: Tensor) -> Tensor:
        if list(images.shape[1:]) != self._image_shape:
            raise UserError(
                f"This ONNX export takes a batch of images of shape {self._image_shape}, not {list(images.shape)}.\n"
                "Stack the results of `preprocess`, or export again with another data.size."
            )
        pixels = images.detach().to("cpu", torch.float32).contiguous()
        (features,) = self._session.run(["features"], {"images": pixels.numpy()})
        return torch.from_numpy(features).to(images.device)
