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

from hla_vit.model.network import HlaVit
from hla_vit.speed import winograd

_MOST_PARAMETERS = 10_000_000  # A larger network takes seconds to trace, and its kernels dominate anyway.
_CHUNK = 8
_TOLERANCE = 1e-3

Function = Callable[[HlaVit, Tensor], Sequence[Tensor]]
"""From a network and a batch to results that each have a row for each image."""


def suits(network: HlaVit, device: torch.device, precision: str) -> bool:
    parameters = sum(parameter.numel() for parameter in network.parameters())
    # A plug-in may branch on its input's values, and a trace would keep only the branch that it saw.
    packages = {type(module).__module__.partition(".")[0] for module in network.modules()}
    is_known = packages <= {"hla_vit", "timm", "torch"}
    return device.type == "cpu" and precision == "fp32" and parameters <= _MOST_PARAMETERS and is_known


class _Module(nn.Module):
    def __init__(self, network: HlaVit, function: Function) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(self.network, images))


class _FixedWinograd(nn.Conv2d):
    """onnxruntime transforms a traced kernel only once, so Winograd pays on fewer images than in training."""

    def forward(self, input: Tensor) -> Tensor:
        pays = winograd._pays(input.new_empty(4 * len(input), *input.shape[1:]))
        return winograd.convolve(input, self.weight) if pays else super().forward(input)


def _transposed(graph: Any, matrices: Any) -> Any:
    *outer, rows, columns = range(matrices.type().dim())
    return graph.op("Transpose", matrices, perm_i=[*outer, columns, rows])


class Traced:
    """Gives what `function` gives. Tracing takes about half a second, so it waits for a second call.

    One trace takes a single image on all cores. Another takes a chunk of images on one core, and chunks run
    side by side.
    """

    def __init__(self, network: HlaVit, function: Function) -> None:
        self._module = _Module(network, function).eval()
        self._calls: Counter[int] = Counter()
        self.sessions: dict[int, Any] = {}
        """By the number of images that each takes. None where the network could not be traced."""

    def __call__(self, images: Tensor) -> list[np.ndarray]:
        chunked = len(images) - len(images) % _CHUNK if len(images) >= 2 * _CHUNK else 0
        if 0 < chunked < len(images):
            return _joined([self(images[:chunked]), self(images[chunked:])])
        size = _CHUNK if chunked else 1
        self._calls[size] += 1
        if self._calls[size] == 2:
            self.sessions[size] = self._trace(images[:size], 1 if chunked else torch.get_num_threads())
        if not (session := self.sessions.get(size)):
            return self._in_pytorch(images)
        array = images.numpy()
        feeds = [{"images": array[start : start + size]} for start in range(0, len(array), size)]
        if not chunked:
            return _joined([session.run(None, feed) for feed in feeds])
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return _joined(list(pool.map(lambda feed: session.run(None, feed), feeds)))

    def _in_pytorch(self, images: Tensor) -> list[np.ndarray]:
        return [result.numpy() for result in self._module(images)]

    def _trace(self, images: Tensor, threads: int) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        # Idle threads would otherwise spin on the cores that the face detector needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Not the traced images, so that the check below notices an input that became a constant.
        other, graph = 1 - images, cast(Any, io.BytesIO())
        module = copy.deepcopy(self._module)
        for layer in module.modules():
            if isinstance(layer, winograd.WinogradConv2d):
                layer.__class__ = _FixedWinograd if len(images) > 1 else nn.Conv2d
            elif isinstance(layer, nn.PReLU):
                layer.__class__ = nn.PReLU  # onnxruntime has a kernel of its own.
        try:
            module(images)  # Fills Winograd's cache of matrices, which must not hold traced tensors.
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.register_custom_op_symbolic("aten::mT", _transposed, 17)
                # The exporter that `hla-vit export` uses takes many times as long.
                torch.onnx.export(
                    module, (images,), graph, input_names=["images"], opset_version=17, dynamo=False
                )
            session = onnxruntime.InferenceSession(graph.getvalue(), options, ["CPUExecutionProvider"])
            pairs = zip(session.run(None, {"images": other.numpy()}), self._in_pytorch(other), strict=True)
            agrees = all(np.allclose(ours, theirs, _TOLERANCE, _TOLERANCE) for ours, theirs in pairs)
        except Exception:  # The exporter raises many types for a layer that it lacks. PyTorch still runs it.
            return None
        return session if agrees else None


def _joined(parts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
