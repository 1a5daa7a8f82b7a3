"""`check`: audit a dataset before it is trained on."""

from codebrim_tools.converters.audit import Audit, audit_dataset
from codebrim_tools.converters.read import ReadOptions, read_dataset
from codebrim_tools.storage.files import PathLike


def check(
    data: PathLike, *, model: PathLike | None = None, device: str | None = None, read: ReadOptions | None = None
) -> Audit:
    """Read every label and decode every image. With `model`, also rank the labels that it disagrees with."""
    predictor = None
    if model is not None:
        from codebrim_tools.inference.loading import load_model  # imports the runtime
        from codebrim_tools.inference.options import InferenceOptions
        from codebrim_tools.inference.suspects import rank_suspects

        predictor = load_model(model, InferenceOptions(device=device))
    dataset = read_dataset(data, read, tolerant=True, names=predictor.classes if predictor else None)
    dataset, duplicates = audit_dataset(dataset)
    suspects = rank_suspects(predictor, dataset, model) if predictor and model else None
    return Audit(str(data), dataset, duplicates, suspects)
