"""What an experiment needs of each kind of model: validation, a digest of the data, and scored trainings."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from codebrim_tools.artifacts.classifier_directory import ClassifierOptions, ClassifierRecord
from codebrim_tools.artifacts.crop_model import VerifierOptions
from codebrim_tools.artifacts.experiment_directory import Trial
from codebrim_tools.commands.classify_train import train_classifier
from codebrim_tools.commands.run import update_verifier
from codebrim_tools.commands.run_report import write_run_report
from codebrim_tools.commands.train import train_detector
from codebrim_tools.converters.patches import read_patches
from codebrim_tools.imaging.image_io import read_image_bytes
from codebrim_tools.modeling.crop_network import get_crop_size
from codebrim_tools.modeling.recipes import VGG16
from codebrim_tools.storage.download import fetch_hub_weights
from codebrim_tools.storage.files import compute_digest
from codebrim_tools.storage.sources import FileRef
from codebrim_tools.structures.issues import IssueLog
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.parallel import map_readable_images
from codebrim_tools.training import datasets as training_data
from codebrim_tools.training.classifier.plan import build_recipes
from codebrim_tools.training.engine_selection import select_engine
from codebrim_tools.training.experiment_file import Experiment, Variant
from codebrim_tools.training.monitoring import TrainingCallback
from codebrim_tools.training.options import TrainingRequest, TrainOptions, validate_train_options
from codebrim_tools.training.segmenter_run import is_segmenter_only


def _compute_digest(values: Iterable[object]) -> str:
    return compute_digest(ascii(list(values)).encode())


def _compute_data_digest(files: Iterable[FileRef | None], labels: Iterable[object]) -> str:
    def digest_file(file: FileRef) -> str:
        return compute_digest(read_image_bytes(file))

    digests = map_readable_images(digest_file, list(filter(None, dict.fromkeys(files))), "reading images", IssueLog())
    return _compute_digest([*(digest for _, digest in digests), *labels])


@dataclass(frozen=True)
class DetectorTask:
    experiment: Experiment
    device: str | None
    darknet: str | None
    callback: TrainingCallback | None
    issues: IssueLog  # receives the unreadable images

    metric = "mAP"

    def _get_options(self, variant: Variant) -> TrainOptions:
        options = variant.options
        assert isinstance(options, TrainOptions)
        options = replace(options, device=self.device or options.device, darknet=self.darknet or options.darknet)
        return validate_train_options(options)

    def validate_variant(self, variant: Variant) -> None:
        options = self._get_options(variant)
        if is_segmenter_only(options.weights):
            raise CodebrimError(f"--weights {options.weights}: has no detector, and an experiment compares box mAP")
        if options.weights not in (None, "none") and not Path(options.weights or "").exists():
            raise CodebrimError(f"--weights {options.weights}: no such run or file; check the path")
        if options.engine == "darknet":
            select_engine(options, 1)
        if variant.verify:
            fetch_hub_weights(f"timm/{VGG16}")

    def compute_data_digest(self) -> str:
        datasets = training_data.read_datasets(self.experiment.data, self.experiment.read)
        if not (datasets := training_data.select_detector_datasets(datasets)):
            raise CodebrimError(f'{self.experiment.data[0]}: has no boxes; for patches, set task = "classifier"')
        dataset = training_data.merge_datasets(datasets)
        labels = [
            (s.name, s.split, s.annotations.xyxy.tolist(), s.annotations.labels.tolist()) for s in dataset.samples
        ]
        return _compute_data_digest((sample.image for sample in dataset.samples), [dataset.classes, *labels])

    def train_repeat(self, variant: Variant, directory: Path, seed: int, fold: int | None) -> list[Trial]:
        """Train or resume the run `directory`, and score it."""
        experiment, options = self.experiment, replace(self._get_options(variant), seed=seed)
        options = replace(options, fold=f"{fold}/{experiment.folds}") if fold else options
        verifier_options = VerifierOptions(variant.verifier_minutes)
        request = TrainingRequest(options, True, experiment.read, variant.verify, verifier_options, None, self.callback)
        training = train_detector(training_data.read_datasets(experiment.data, experiment.read), directory, request)
        assert training
        self.issues["unreadable"] += training.notes["unreadable"]
        if variant.verify:
            update_verifier(training, options.device)
        result = write_run_report(directory, options.device, variant.verify, split=experiment.score)
        if result.map != result.map:
            raise CodebrimError(f"the {result.split} split holds no labelled box; add images, or change the split")
        details: dict[str, float | None] = {"Detector alone": result.alone.map} if result.alone else {}
        details |= {f"AP {name}": score.ap if score.truths else None for name, score in result.classes.items()}
        images_digest = _compute_digest(sorted(sample.name for sample in result.dataset.samples))
        return [Trial(variant.name, directory.name, result.split, images_digest, result.map, details)]


@dataclass(frozen=True)
class ClassifierTask:
    experiment: Experiment
    device: str | None
    callback: TrainingCallback | None
    issues: IssueLog

    metric = "Accuracy"

    def validate_variant(self, variant: Variant) -> None:
        assert isinstance(variant.options, ClassifierOptions)
        recipe, *other_recipes = build_recipes(variant.options).values()
        if other_recipes:
            raise CodebrimError(f"--recipe {variant.options.recipe}: give each recipe its own variant")
        get_crop_size(recipe)

    def compute_data_digest(self) -> str:
        path, *other_paths = self.experiment.data
        if other_paths:
            raise CodebrimError(f"{other_paths[0]}: a classifier takes one dataset; remove the others")
        data = read_patches(path, self.experiment.read)
        labels = [(patch.name, patch.split, patch.labels, patch.window) for patch in data.patches]
        return _compute_data_digest((patch.image for patch in data.patches), [data.classes, *labels])

    def _build_trial(self, variant: Variant, record: ClassifierRecord) -> Trial:
        scores, split = record.scores, "val" if self.experiment.score == "val" else record.scores["split"]
        images_digest = _compute_digest(record.photos[split])
        if split != scores["split"]:
            return Trial(
                variant.name, record.name, split, images_digest, record.history[record.kept_epoch - 1].val_accuracy, {}
            )
        details = {heading: scores[heading.lower()] for heading in ("Precision", "Recall", "F1", "AUC", "RMSE")}
        return Trial(variant.name, record.name, split, images_digest, scores["accuracy"], details)

    def train_repeat(self, variant: Variant, directory: Path, seed: int, fold: int | None) -> list[Trial]:
        """With a `fold`, every fold is trained beside `directory`, since they share the decoded patches."""
        assert isinstance(variant.options, ClassifierOptions)
        (data,), read = self.experiment.data, self.experiment.read
        options, directory = replace(variant.options, seed=seed), directory.parent if fold else directory
        result = train_classifier(
            data, directory, options, resume=True, device=self.device, read=read, callback=self.callback
        )
        self.issues["unreadable"] += result.notes["unreadable"]
        return [self._build_trial(variant, record) for record in result.records]
