"""A model's buffers that are state, such as BatchNorm's statistics. Only a step that commits may change them."""

import torch
from torch import Tensor, nn

from shoal._step.protocol import Group


class ModelBuffers:
    """Copies, restores and shares them.

    Attributes:
        before_step: Their values as of the last commit, while a step is being computed.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._saved_names = model, model.state_dict().keys()
        self._has_any = any(name in self._saved_names for name, _ in model.named_buffers())
        self.before_step: dict[str, Tensor] = {}

    def copies(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self._live().items()}

    def committed(self) -> dict[str, Tensor]:
        """Copies of their values as of the last commit, under all their names. Another thread may call this."""
        # A step may begin or end while they are copied. Its forward passes run only while `before_step` is set.
        before, copies = self.before_step, self.copies()
        values = copies | before | self.before_step
        named = self._model.named_buffers(remove_duplicate=False) if values else ()
        first_names: dict[int, str] = {}
        return {
            name: values[first] for name, one in named if (first := first_names.setdefault(id(one), name)) in values
        }

    @torch.no_grad()
    def load(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            if (buffer := self._model.get_buffer(name)).shape == value.shape:
                buffer.copy_(value)
            else:  # A forward pass has sized it.
                buffer.data = value.clone()

    @torch.no_grad()
    def broadcast(self, group: Group, source: int) -> None:
        if group.size == 1:
            return
        by_kind: dict[object, list[Tensor]] = {}
        for buffer in self._live().values():
            by_kind.setdefault((buffer.dtype, buffer.device), []).append(buffer)
        for buffers in by_kind.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            group.broadcast(flat.view(torch.uint8), source)
            group.wait()
            for buffer, value in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(value.view(buffer.shape))

    def _live(self) -> dict[str, Tensor]:
        if not self._has_any:
            return {}
        return {name: buffer for name, buffer in self._model.named_buffers() if name in self._saved_names}
