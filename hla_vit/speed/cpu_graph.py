"""What a CUDA graph does, on a CPU: a replay runs the same kernels on the same memory, and no Python of ours.

It gains no speed. It shows without a GPU whether a step can be recorded, and whether its replay is right.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_READ_ON_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(eq=False)
class _Memory:
    """One allocation. Unless it is `lasting`, each replay makes it anew and frees it after its last use."""

    storage: UntypedStorage | None
    lasting: bool
    last_use: int = 0


@dataclass(frozen=True)
class _View:
    memory: _Memory
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    def tensor(self) -> Tensor:
        storage: Any = self.memory.storage
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.geometry)


class CpuGraph(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, list[_Memory | None]]] = []
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _reads_on_the_host(kernel, args):
            raise RuntimeError(f"{kernel} makes the host wait for a value")
        if kernel.is_view or torch.Tag.inplace_view in kernel.tags or kernel.namespace == "profiler":
            return kernel(*args, **kwargs)
        inputs = tree_map_only(Tensor, self._view, (args, kwargs))
        result = kernel(*args, **kwargs)
        self.calls.append((kernel, inputs, [self._new_memory(output) for output in tree_leaves(result)]))
        return result

    def _view(self, tensor: Tensor) -> _View:
        storage = tensor.untyped_storage()
        if storage not in self._memories:  # It was there before the recording.
            self._memories[storage] = _Memory(storage, lasting=True)
        self._memories[storage].last_use = len(self.calls)
        return _View(
            self._memories[storage], tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        )

    def _new_memory(self, output: Any) -> _Memory | None:
        if not isinstance(output, Tensor) or output.untyped_storage() in self._memories:
            return None
        memory = self._memories[output.untyped_storage()] = _Memory(None, False, last_use=len(self.calls))
        return memory

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        # What outlives the recording, such as a saved activation, keeps its address for later graphs.
        for storage, memory in self._memories.items():
            memory.storage, memory.lasting = storage, True

    @torch.no_grad()
    def replay(self) -> None:
        for index, (kernel, inputs, outputs) in enumerate(self.calls):
            args, kwargs = tree_map_only(_View, _View.tensor, inputs)
            for memory, output in zip(outputs, tree_leaves(kernel(*args, **kwargs)), strict=True):
                if memory and memory.storage is not None:
                    memory.storage.copy_(output.untyped_storage())
                elif memory:
                    memory.storage = output.untyped_storage()
            used = [view.memory for view in tree_leaves(inputs) if isinstance(view, _View)]
            for memory in (*used, *outputs):
                if memory and not memory.lasting and memory.last_use == index:
                    memory.storage = None


def _reads_on_the_host(kernel: Any, args: Any) -> bool:
    if kernel is torch.ops.aten.index.Tensor:  # Only a mask makes its size depend on values.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_READ_ON_THE_HOST.intersection(kernel.tags))
