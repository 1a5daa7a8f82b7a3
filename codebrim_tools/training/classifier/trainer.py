"""The training loop of verifiers and classifiers."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from codebrim_tools.modeling.crop_network import CropNet
from codebrim_tools.modeling.precision import LossScaler
from codebrim_tools.modeling.recipes import Recipe
from codebrim_tools.system.errors import CodebrimError
from codebrim_tools.system.hardware import report_out_of_memory
from codebrim_tools.training.optimization import TrainingState, compute_cosine_multiplier, create_optimizer

LossFunction = Callable[[Tensor, Tensor], Tensor]
OUT_OF_MEMORY_ADVICE = "use a smaller --model or another --device, or a smaller --batch for a classifier"


class ClassifierBatch(NamedTuple):
    features: Tensor  # from `CropNet.features`
    targets: Tensor
    progress: float  # of all training steps, in 0..1


class ClassifierTrainer:
    def __init__(self, net: CropNet, recipe: Recipe, loss: LossFunction) -> None:
        self.net, self.recipe, self.loss = net, recipe, loss
        self._modules = net.layers[net.frozen :], net.head
        groups = [
            {"params": parameters, "lr_multiplier": multiplier, "weight_decay": 0.05 * (recipe.optimizer == "adamw")}
            for module, multiplier in zip(self._modules, (recipe.backbone_lr_multiplier, 1.0), strict=True)
            if (parameters := [*module.parameters()])
        ]
        self._state = TrainingState(net, create_optimizer(recipe.optimizer, groups, (0.9, 0.999)))
        self._scaler = LossScaler(self._state.optimizer, net.device.type)

    def train_batches(
        self, batches: Iterable[ClassifierBatch], on_batch: Callable[[Tensor, Tensor], object] | None = None
    ) -> None:
        """One optimizer step per batch, after which `on_batch` is called with its outputs and targets."""
        net = self.net
        for module in self._modules:
            module.train()
        with report_out_of_memory(net.device, OUT_OF_MEMORY_ADVICE):
            for features, targets, progress in batches:
                outputs = net.apply_head(features)
                loss = self.loss(outputs, targets)
                if not loss.isfinite():
                    raise CodebrimError("the loss became NaN; train again with a lower --lr")
                self._scaler.backward(loss)
                multiplier = compute_cosine_multiplier(progress, 0.05, 0) if self.recipe.optimizer == "adamw" else 1
                with self._scaler.unscale_gradients():
                    self._state.step(self.recipe.learning_rate * multiplier)
                if on_batch:
                    on_batch(outputs.detach(), targets)
        net.eval()

    def get_trainable_weights(self) -> dict[str, Tensor]:
        """References to the tensors of the unfrozen layers."""
        frozen_prefixes = tuple(f"layers.{index}." for index in range(self.net.frozen))
        return {name: tensor for name, tensor in self.net.state_dict().items() if not name.startswith(frozen_prefixes)}

    def get_moments(self) -> dict[str, Tensor]:
        return self._state.get_moments()

    def restore(self, weights: dict[str, Tensor], moments: dict[str, Tensor]) -> None:
        self.net.load_state_dict(weights, strict=False)
        self._state.restore_moments(moments)
