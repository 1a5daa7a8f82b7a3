"""Training and scoring one classifier on one partition of a patch store."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from codebrim_tools.artifacts.classifier_directory import MODEL_FILE, ClassifierOptions, ClassifierRecord
from codebrim_tools.artifacts.crop_model import CropModelMetadata
from codebrim_tools.artifacts.model_file import write_model_file
from codebrim_tools.eval.classification import Classification
from codebrim_tools.inference.classifier import Classifier
from codebrim_tools.modeling.crop_network import create_network
from codebrim_tools.modeling.crop_serialization import export_tensors
from codebrim_tools.modeling.recipes import Recipe
from codebrim_tools.storage.files import format_json
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.logging import logger
from codebrim_tools.training.classifier.epochs import ClassifierTrainingConfig, fit_classifier, select_best_epoch
from codebrim_tools.training.classifier.patch_store import Partition, PatchStore, move_leaked_rows
from codebrim_tools.training.classifier.views import PatchViews
from codebrim_tools.training.monitoring import TrainingCallback

CHECKPOINT_FILE = "checkpoint.safetensors"
_DEFAULT_SAMPLE_COUNT = 40_000  # over all epochs


@dataclass
class FoldTrainer:
    partition: Partition
    options: ClassifierOptions
    device: str
    callback: TrainingCallback | None = None
    cached_views: dict[str, PatchViews] = field(default_factory=dict)  # by split; the next recipe continues from them

    def train_recipe(
        self, store: PatchStore, name: str, recipe: Recipe, directory: Path
    ) -> tuple[Classification, ClassifierRecord]:
        """Write the model to `directory`. The caller writes the record, and then deletes CHECKPOINT_FILE."""
        data, seed, minutes = store.data, self.options.seed or 0, self.options.minutes
        patch_count = len(self.partition["train"])
        if not recipe.epochs and not minutes:
            recipe = replace(recipe, epochs=int(np.clip(_DEFAULT_SAMPLE_COUNT // patch_count, 3, 30)))
        logger.info("Training %s on %d patches, on %s, into %s", name, patch_count, self.device, directory)
        net = create_network(recipe, len(data.classes), seed).move_to_device(self.device)

        def build_views(split: str, augment: str, count: int) -> PatchViews:
            source = self.cached_views.get(split) if count else None
            views = PatchViews(net, store.pixels, self.partition[split], augment, count, seed, source)
            if count:
                self.cached_views[split] = views
            return views

        views = build_views("train", recipe.augment, recipe.view_count), build_views("val", "none", min(net.frozen, 1))
        labels, seconds, checkpoint = data.build_label_matrix(), minutes and 60 * minutes, directory / CHECKPOINT_FILE
        config = ClassifierTrainingConfig(
            recipe, *views, labels, data.multi_label, seconds, seed, checkpoint, self.callback
        )
        history = fit_classifier(net, config)
        metadata = CropModelMetadata(
            spec=net.spec, classes=data.classes, multi_label=data.multi_label, patch_pixels=store.patch_pixels
        )
        write_model_file(directory / MODEL_FILE, metadata, export_tensors(net))
        distinct = move_leaked_rows(store, self.partition)
        result = self._score_classifier(Classifier(net, metadata), directory.resolve().name, store, distinct)
        return result, ClassifierRecord(
            name=result.source,
            recipe=name,
            backbone=net.spec.backbone,
            trainable=sum(parameter.numel() for parameter in net.parameters() if parameter.requires_grad),
            device=self.device,
            history=history,
            kept_epoch=select_best_epoch(history, recipe).epoch,
            scores=msgspec.json.decode(format_json(result.as_dict())),
            photos={split: sorted({a for row in rows for a in store.aliases[row]}) for split, rows in distinct.items()},
        )

    def _score_classifier(self, model: Classifier, name: str, store: PatchStore, distinct: Partition) -> Classification:
        """Score on `test`, or else on `val`, without the rows that `distinct` has moved to another split."""
        split = "test" if len(distinct["test"]) else "val"
        rows, issues = np.intersect1d(self.partition[split], distinct[split]), IssueLog()
        leaked_rows = np.setdiff1d(self.partition[split], rows)
        issues.update(store.data.issues)
        for kind, seen_split in (("trained_on", "train"), ("tuned_on", "val")):
            issues[kind] = [store.data.patches[row].name for row in np.intersect1d(leaked_rows, distinct[seen_split])]
        warnings = ["The data has no test split, so these are val figures, which flatter the model."] * (split == "val")
        if len(leaked_rows):
            warnings += [f"{len(leaked_rows)} {split} patches share their image with another split, and are left out."]
        patches = replace(store.data, patches=[store.data.patches[row] for row in rows], issues=issues)
        return Classification(name, split, patches, model.predict_probabilities(store.pixels, rows), tuple(warnings))
