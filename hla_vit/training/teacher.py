"""A trained model whose answers the student learns."""

import torch

from hla_vit import hardware, hub, speed
from hla_vit.data.batch import Batch
from hla_vit.data.transforms import resize
from hla_vit.errors import UserError, some
from hla_vit.model.network import stack_logits
from hla_vit.model.saved import load_model


class Teacher:
    def __init__(self, name: str, classes: list[str], device: torch.device, precision: str) -> None:
        model = load_model(name)
        if not model.network.config.has_classes:
            raise UserError(f"The teacher {name} has learned no classes. Choose one that has.")
        if unknown := [label for label in classes if label not in model.classes]:
            raise UserError(
                f"The teacher {name} does not know the class {some(unknown)}. Choose a teacher that was "
                "trained on all of this pack's classes."
            )
        self.sha256: str = hub.model_record(name)["weights_sha256"]
        self.network = speed.adapt(model.network.requires_grad_(False), device, precision)
        self.columns = torch.tensor([model.classes.index(label) for label in classes], device=device)
        self.precision = precision

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Batch:
        """Adds the target `teacher`: its logits for the very images that the student sees.

        Their mirror images are left out, since the teacher's pass can cost more than the student's step.
        """
        with hardware.autocast(batch.images.device, self.precision):
            logits = stack_logits(self.network(resize(batch.images, self.network.config.image_size)))
        return batch._replace(targets=batch.targets | {"teacher": self.network.fuse(logits)[:, self.columns]})
