"""What a reader must know before trusting a score: trained images, and images unlike the model's own."""

from typing import Any

from hla_vit.data.faces import Framing
from hla_vit.data.index import Pack, Split
from hla_vit.errors import some
from hla_vit.model.saved import TrainedModel

# Differences below these are within what the usual zoom and shift augmentations cover.
_MUCH_SMALLER, _OTHER_SCALE, _OTHER_PLACE = 0.75, 0.15, 0.08


def overlap_notes(model: TrainedModel, split: Split, overlap: dict[str, Any]) -> list[str]:
    trained, total = overlap["images"], overlap["of"]
    notes = []
    if trained == total:
        notes.append(
            f"The model was trained on all {total:,} of these images, so this is not a held-out score."
        )
    elif overlap["left_out"]:
        notes.append(
            f"The model was trained on {trained:,} of these {total:,} images or on copies of them. "
            f"The scores are those of the other {total - trained:,}."
        )
    elif trained:
        notes.append(
            f"{trained:,} of these {total:,} images are copies of training images. They are included, as in "
            "the run's own report."
        )
    is_other_pack = all(each.fingerprint != split.pack.fingerprint for each in model.trained_on.sets)
    if trained < total and overlap["complete"] and is_other_pack:
        notes.append(
            "This is not a pack that the model was trained on. Exact copies of its training images are "
            "recognised here, but not those that were cropped, edited or compressed again."
        )
    for each in model.trained_on.sets:
        subject = "This model" if each is model.trained_on.sets[-1] else "The model that it started from"
        if each.kinds and not each.is_recognisable_in(split):
            notes.append(
                f"{subject} was trained on a pack of another size or colour, and one of the two packs is of "
                "format 1. Whether they share images cannot be known, so the scores may be too high."
            )
        elif not each.is_recognisable_in(split):
            notes.append(
                f"{subject} has no record of its training images, and this is not the pack that it was "
                f"trained on (fingerprint {each.fingerprint or 'unknown'}, here {split.pack.fingerprint}). "
                "Whether it was trained on these images cannot be known, so the scores may be too high."
            )
        elif not each.kinds:
            notes.append(
                f"{subject} has no record of its training images, but this is its pack. All of "
                f"{' and '.join(each.splits)} is taken as trained on, since the images used cannot be known."
            )
    return notes


def matching_notes(scores: dict[str, Any]) -> list[str]:
    notes = []
    if subset := scores.get("subset"):
        matched, entries = subset["matched"], subset["entries"]
        note = f"{matched:,} of the {entries:,} entries of {subset['file']} matched an image."
        if subset["unmatched"]:
            note += f" These did not: {some(subset['unmatched'])}"
        notes.append(note)
    if unmatched := scores.get("unmatched_classes"):
        if names := unmatched["only_in_data"]:
            notes.append(
                f"The model lacks {some(names, 20)}: {unmatched['images_left_out']:,} images are left out."
            )
        if names := unmatched["only_in_model"]:
            effect = "predicting that counts as a mistake, unless you pass --classes shared"
            if unmatched["shared_only"]:
                effect = "each prediction is the likeliest of the classes that both have"
            notes.append(f"The data lack {some(names, 20)}: {effect}.")
    return notes


def affect_notes(model: TrainedModel, scores: dict[str, Any]) -> list[str]:
    config = model.network.config
    if config.has_affect and not scores.get("affect", {}).get("count"):
        return ["These images have no valence or arousal, so the model's are not scored."]
    if config.has_classes and "accuracy" not in scores:
        return ["These images have none of the model's classes, so only valence and arousal are scored."]
    return []


def pixel_notes(model: TrainedModel, pack: Pack) -> list[str]:
    notes = []
    if pack.pixels.grey and not model.pixels.grey:
        notes.append("The model was trained in colour, but these images are grey, which lowers its scores.")
    if model.pixels.grey and not pack.pixels.grey:
        notes.append("The model was trained on grey images, so these colour images were made grey.")
    detail = min(model.pixels.size, model.network.config.image_size)
    if pack.pixels.size < _MUCH_SMALLER * detail:
        notes.append(
            f"The model was trained on images of {detail} pixels a side, but these have {pack.pixels.size}, "
            "which can lower its scores."
        )
    if _framed_differently(model.framing, pack.manifest["framing"]):
        notes.append(
            "These faces are cropped in another way than the model's training images, which can lower its "
            "scores. `hla-vit predict` frames each face as the model expects."
        )
    return notes


def _framed_differently(first: dict[str, Any], second: dict[str, Any]) -> bool:
    ours, theirs = Framing.recorded(first), Framing.recorded(second)
    if not ours or not theirs:
        return first.get("origin") != second.get("origin")
    shift = max(abs(ours.centre_x - theirs.centre_x), abs(ours.centre_y - theirs.centre_y))
    return shift > _OTHER_PLACE or abs(theirs.face_height / ours.face_height - 1) > _OTHER_SCALE
