"""The learning rate schedule of a cfg, and its rescaling to the run's length."""

import math
import random
from dataclasses import dataclass

from codebrim_tools.darknet_cfg.text import Section

CHECKPOINTS = 7
# darknet's policies, and the keys that each one reads.
POLICY_KEYS = {
    "constant": (),
    "step": ("step", "scale"),
    "steps": ("steps", "scales"),
    "exp": ("gamma",),
    "poly": (),
    "random": (),
    "sigmoid": ("gamma", "step"),
    "sgdr": ("sgdr_cycle", "sgdr_mult", "learning_rate_min"),
}


@dataclass(frozen=True)
class LearningRateSchedule:
    """The fields are the [net] keys of the same names."""

    policy: str
    max_batches: int
    burn_in: int
    power: float
    steps: list[float]
    scales: list[float]
    step: int
    scale: float
    gamma: float
    sgdr_cycle: int
    sgdr_mult: int
    learning_rate_min: float

    def compute_rate(self, base_rate: float, iteration: float) -> float:
        """darknet's learning rate at the 1-based `iteration`."""
        if iteration < self.burn_in:
            return base_rate * (iteration / self.burn_in) ** self.power
        match self.policy:
            case "step":
                return base_rate * self.scale ** (iteration // self.step)
            case "steps":
                step_count = next((i for i, step in enumerate(self.steps) if step > iteration), len(self.steps))
                return base_rate * math.prod(self.scales[:step_count])
            case "exp":
                return base_rate * self.gamma**iteration
            case "poly":
                return base_rate * max(0, 1 - iteration / self.max_batches) ** self.power
            case "random":
                return base_rate * random.Random(iteration).random() ** self.power
            case "sigmoid":
                return base_rate * (1 - math.tanh(self.gamma * (iteration - self.step) / 2)) / 2
            case "sgdr":
                cycle_length = self.sgdr_cycle
                while iteration > cycle_length:
                    iteration, cycle_length = iteration - cycle_length, cycle_length * self.sgdr_mult
                cosine = (1 + math.cos(math.pi * iteration / cycle_length)) / 2
                return self.learning_rate_min + (base_rate - self.learning_rate_min) * cosine
        return base_rate


def read_schedule(net: Section) -> LearningRateSchedule:
    """The schedule of a [net] section that has `max_batches`, with darknet's defaults."""
    policy, max_batches = net.options.get("policy", "constant"), net.get_int("max_batches", minimum=1)
    if policy not in POLICY_KEYS:
        raise net.make_error(f"unknown policy `{policy}`; known: {', '.join(POLICY_KEYS)}", "policy")
    steps, scales = (net.get_numbers("steps"), net.get_numbers("scales")) if policy == "steps" else ([], [])
    if len(scales) < len(steps) or min(scales, default=0) < 0:
        raise net.make_error(f"`scales` needs a non-negative factor for each of the {len(steps)} `steps`", "scales")
    return LearningRateSchedule(
        policy=policy,
        max_batches=max_batches,
        burn_in=net.get_int("burn_in", 0),
        power=net.get_float("power", 4, minimum=0),
        steps=steps,
        scales=scales,
        step=net.get_int("step", 1, 1),
        scale=net.get_float("scale", 1, minimum=0),
        gamma=net.get_float("gamma", 1, minimum=0),
        sgdr_cycle=net.get_int("sgdr_cycle", max_batches, 1),
        sgdr_mult=net.get_int("sgdr_mult", 2, 1),
        learning_rate_min=net.get_float("learning_rate_min", 1e-5, minimum=0),
    )


def list_checkpoint_iterations(iterations: int) -> list[int]:
    """300, 500, ... and the end, as in the detection paper; about seven, evenly spread, for other lengths."""
    if 1100 <= iterations <= 2100:
        return [*range(300, iterations, 200), iterations]
    step = -(-iterations // CHECKPOINTS)
    return [*range(step, iterations, step), iterations]


def _rescale_schedule(sections: list[Section], factor: float, default_burn_in: int) -> None:
    """Multiply each key that counts iterations by `factor`."""
    net = sections[0]
    if "burn_in" in net.options:  # in proportion, upstream's 1000 of 500500 would leave almost no warm-up
        burn_in = net.get_int("burn_in")
        net.set_options(burn_in=max(round(burn_in * factor), min(burn_in, default_burn_in)))
    for key in ("steps", "step", "sgdr_cycle"):
        if key in net.options:
            net.set_options(**{key: [max(1, round(value * factor)) for value in net.get_numbers(key)]})
    if net.options.get("policy") == "exp":
        net.set_options(gamma=net.get_float("gamma", 1, minimum=0, maximum=1) ** (1 / factor))
    elif net.options.get("policy") == "sigmoid":
        net.set_options(gamma=net.get_number("gamma", 1) / factor)
    for section in sections[1:]:
        if section.get_int("stopbackward", 0) > 1:  # 1 is not an iteration: it freezes the layers permanently
            section.set_options(stopbackward=max(2, round(section.get_int("stopbackward") * factor)))
        if "dont_update" in section.options:
            section.set_options(dont_update=round(section.get_int("dont_update") * factor))


def set_schedule(sections: list[Section], iterations: int) -> None:
    """Rescale the cfg's schedule from `max_batches` to `iterations`, and add a warm-up and a decay if it has none.

    A cfg with `max_batches` equal to `iterations` is unchanged.
    """
    net = sections[0]
    max_batches, default_burn_in = net.get_int("max_batches", 0), min(1000, iterations // 15)
    if max_batches == iterations:
        return
    if max_batches:
        _rescale_schedule(sections, iterations / max_batches, default_burn_in)
    defaults: dict[str, object] = {"burn_in": default_burn_in, "policy": "steps"}
    if net.options.get("policy") == "sgdr":
        defaults["sgdr_cycle"] = iterations * 11 // 10  # it ends at 2%; several GPUs can overstep, and must not restart
    elif net.options.get("policy", "steps") == "steps":
        steps = [round(iterations * 0.8), round(iterations * 0.9)]
        defaults |= {"steps": steps, "scales": [0.1] * len(net.get_numbers("steps", [*steps]))}
    net.set_options(max_batches=iterations, **{key: value for key, value in defaults.items() if key not in net.options})
