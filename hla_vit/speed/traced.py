"""A small network on a CPU, traced and run by onnxruntime.

In PyTorch, such a network spends about as long between its kernels as in them.
"""

import copy
import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from hla_vit.data.transforms import prepare
from hla_vit.model.network import HlaVit
from hla_vit.speed import winograd
from hla_vit.speed.resizing import PrepareByProducts

_MOST_PARAMETERS = 10_000_000  # A larger network takes seconds to trace, and its kernels dominate anyway.
_CHUNK = 8
_IMAGES_THAT_REPAY = 2000  # A trace costs a second or two, and saves about a millisecond an image.
_TOLERANCE = 1e-3

Function = Callable[[HlaVit, Tensor], Sequence[Tensor]]
"""From a network and a batch to results that each have a row for each image."""


def suits(network: HlaVit, device: torch.device, precision: str) -> bool:
    parameters = sum(parameter.numel() for parameter in network.parameters())
    # A plug-in may branch on its input's values, and a trace would keep only the branch that it saw.
    packages = {type(module).__module__.partition(".")[0] for module in network.modules()}
    is_known = packages <= {"hla_vit", "timm", "torch"}
    return device.type == "cpu" and precision == "fp32" and parameters <= _MOST_PARAMETERS and is_known


class _FixedWinograd(nn.Conv2d):
    """onnxruntime transforms a traced kernel only once, so Winograd pays on fewer images than in training."""

    def forward(self, input: Tensor) -> Tensor:
        pays = winograd._pays(input.new_empty(4 * len(input), *input.shape[1:]))
        return winograd.convolve(input, self.weight) if pays else super().forward(input)


class _GreyConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input[:, :2])


def _drop_third_channel(network: HlaVit) -> None:
    """A grey image's normalised channels are lines in its one value, so two of them give the third."""
    first = next((layer for layer in network.backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    if type(first) is nn.Conv2d and (first.in_channels, first.groups) == (3, 1):
        lines = torch.stack([1 / network.std, -network.mean / network.std]).flatten(1).double()
        mixture = (lines[:, :2].pinverse() @ lines).float()
        first.weight.data = torch.einsum("kc,ochw->okhw", mixture, first.weight.data).contiguous()
        first.__class__ = _GreyConv2d


class _ToTrace(nn.Module):
    """A copy of the network, with the layers that are quickest in onnxruntime for pixels of this shape."""

    def __init__(self, network: HlaVit, function: Function, shape: Sequence[int]) -> None:
        super().__init__()
        count, side, _, channels = shape
        self.network, self.function = copy.deepcopy(network), function
        self.prepare = PrepareByProducts(side, network.config.image_size)
        convolution: Any = _FixedWinograd if count > 1 else nn.Conv2d
        for layer in self.modules():
            if isinstance(layer, winograd.WinogradConv2d):
                layer.__class__ = convolution
            elif isinstance(layer, nn.PReLU):
                layer.__class__ = nn.PReLU
        if channels == 1:
            _drop_third_channel(self.network)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(self.network, self.prepare(pixels)))


def _transposed(graph: Any, matrices: Any) -> Any:
    *outer, rows, columns = range(matrices.type().dim())
    return graph.op("Transpose", matrices, perm_i=[*outer, columns, rows])


class Traced:
    """Gives what `function` gives for stored pixels.

    Tracing is slow, so it waits for a second job, or until the first has proved long. One trace takes a
    single image on all cores. Another takes a chunk of images on one core, and chunks run side by side.
    """

    def __init__(self, network: HlaVit, function: Function) -> None:
        self._network, self._function = network, function
        self._images_done: Counter[int] = Counter()
        self.jobs = 0
        """Counted by the caller. A program that comes back, such as a server, will come again."""
        self.sessions: dict[int, Any] = {}
        """By the number of images that each takes. None where the network could not be traced."""

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        chunked = len(pixels) - len(pixels) % _CHUNK if len(pixels) >= 2 * _CHUNK else 0
        if 0 < chunked < len(pixels):
            return _joined([self(pixels[:chunked]), self(pixels[chunked:])])
        size = _CHUNK if chunked else 1
        enough = 1 if self.jobs > 1 else _IMAGES_THAT_REPAY
        if size not in self.sessions and self._images_done[size] >= enough:
            self.sessions[size] = self._trace(pixels[:size], 1 if chunked else torch.get_num_threads())
        self._images_done[size] += len(pixels)
        if not (session := self.sessions.get(size)):
            return self._in_pytorch(pixels)
        feeds = [{"pixels": pixels[start : start + size]} for start in range(0, len(pixels), size)]
        if not chunked:
            return _joined([session.run(None, feed) for feed in feeds])
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return _joined(list(pool.map(lambda feed: session.run(None, feed), feeds)))

    def _in_pytorch(self, pixels: np.ndarray) -> list[np.ndarray]:
        images = prepare(torch.from_numpy(pixels), self._network.config.image_size)
        return [result.numpy() for result in self._function(self._network, images)]

    def _trace(self, pixels: np.ndarray, threads: int) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Idle threads would otherwise keep spinning on the cores that the face detector needs next.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "500")
        module, example = _ToTrace(self._network, self._function, pixels.shape).eval(), torch.tensor(pixels)
        # Not the traced pixels, so that the check below notices an input that became a constant.
        other, graph = 255 - pixels, cast(Any, io.BytesIO())
        try:
            module(example)  # Fills Winograd's cache of matrices, which must not hold traced tensors.
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.register_custom_op_symbolic("aten::mT", _transposed, 17)
                # The exporter that `hla-vit export` uses takes many times as long.
                torch.onnx.export(
                    module, (example,), graph, input_names=["pixels"], opset_version=17, dynamo=False
                )
            session = onnxruntime.InferenceSession(graph.getvalue(), options, ["CPUExecutionProvider"])
            pairs = zip(session.run(None, {"pixels": other}), self._in_pytorch(other), strict=True)
            agrees = all(np.allclose(ours, theirs, _TOLERANCE, _TOLERANCE) for ours, theirs in pairs)
        except Exception:  # The exporter raises many types for a layer that it lacks. PyTorch still runs it.
            return None
        return session if agrees else None


def _joined(parts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
