"""Classify a photograph with ResNet-50 and find its objects with DETR: python examples/photograph.py [PHOTO]

Each answer is shown beside that of the model's own Python pipeline. The exit status is 1 if they differ.
Needs: pip install '.[vision,torch]' transformers timm scikit-image
"""

import sys
import warnings
from importlib import resources
from pathlib import Path

import numpy as np
import platformdirs
import torch
import transformers

import clinfer
from clinfer.vision import Classes, Detections, Pipeline

MODELS = platformdirs.user_cache_path("clinfer-examples")
THRESHOLD = 0.7
SCORE_TOLERANCE, PIXEL_TOLERANCE = 0.02, 2


def export(theirs: transformers.Pipeline, outputs: list[str], *, any_size: bool) -> Path:
    """The model as ONNX, with its labels and preprocessing beside it, as a model hub keeps them."""
    folder = MODELS / theirs.model.name_or_path
    path, draft = folder / "model.onnx", folder / "draft.onnx"
    if not path.exists():
        theirs.model.config.save_pretrained(folder)
        theirs.image_processor.save_pretrained(folder)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                theirs.model,
                (torch.zeros(1, 3, 224, 224),),
                draft,
                input_names=["pixel_values"],
                output_names=outputs,
                dynamic_axes={"pixel_values": {2: "height", 3: "width"}} if any_size else None,
                dynamo=False,
            )
        draft.replace(path)
    return path


def decide(model: Path, photo: str, **choices: float) -> Classes:
    """All that an application needs: the task, labels and preprocessing are read from the model's folder."""
    pipeline = Pipeline(clinfer.InferenceSession(model, fallback="error"), photo, **choices)
    for subject, choice in pipeline.chosen.items():
        print(f"{subject + ':':16}{choice}")
    (result,) = pipeline
    return result.decision


def compare(ours: Classes, theirs: list[dict]) -> bool:
    agrees = len(ours) == len(theirs)
    for place, other in enumerate(sorted(theirs, key=lambda entry: -entry["score"])[: len(ours)]):
        label, score = ours.labels[place], ours.scores[place]
        left, right = f"{score:.3f} {label[:24]}", f"{other['score']:.3f} {other['label'][:24]}"
        agrees &= label == other["label"] and abs(score - other["score"]) < SCORE_TOLERANCE
        if isinstance(ours, Detections):
            box, other_box = ours.boxes[place], list(other["box"].values())
            left, right = f"{left} {box.astype(int).tolist()}", f"{right} {other_box}"
            agrees &= np.abs(box - np.maximum(other_box, 0)).max() < PIXEL_TOLERANCE
        print(f"  clinfer {left:46} transformers {right}")
    print("They agree.\n" if agrees else f"They differ: {len(ours)} and {len(theirs)} answers.\n")
    return bool(agrees)


def main(photo: str = "") -> bool:
    photo = photo or str(resources.files("skimage") / "data" / "coffee.png")
    classifier = transformers.pipeline("image-classification", "microsoft/resnet-50", device="cpu")
    classes = decide(export(classifier, ["logits"], any_size=False), photo, top_k=3)
    same_classes = compare(classes, classifier(photo, top_k=3))

    detector = transformers.pipeline("object-detection", "facebook/detr-resnet-50", device="cpu")
    objects = decide(export(detector, ["logits", "pred_boxes"], any_size=True), photo, threshold=THRESHOLD)
    return compare(objects, detector(photo, threshold=THRESHOLD)) and same_classes


if __name__ == "__main__":
    try:
        sys.exit(not main(*sys.argv[1:2]))
    except clinfer.ClinferError as error:
        sys.exit(f"error: {error}")
