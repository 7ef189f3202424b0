"""The one training loop, on Lightning Fabric."""

import copy
import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, cast

import torch
from torch import Tensor

from gemd_plugin.errors import DataError, GemdError, NonFiniteError
from gemd_plugin.models.few_shot import FewShotModel
from gemd_plugin.progress import progress_bar
from gemd_plugin.storage.checkpoints import LATEST_FILE
from gemd_plugin.training.batches import Batch, Feed, derived_seed
from gemd_plugin.training.loader import default_workers, loader
from gemd_plugin.training.objectives import Objective
from gemd_plugin.training.pace import Pace
from gemd_plugin.training.run import Run
from gemd_plugin.training.run_folder import START_FILE
from gemd_plugin.training.schedule import make_optimizer, rate_factor
from gemd_plugin.training.stopping import TrainingStopped, signal_flags

_LOG_ROWS, _MAX_STEPS_PER_ROW = 200, 100  # a stage logs that many rows, or more if it is long
_STORED_AS = {"momentum_buffer": "momentum", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "step": "adam_step"}


class Diverged(GemdError):
    """The loss or the weights stopped being finite."""


class Stage:
    """Trains one objective on one feed, from wherever `run.position` stands.

    Args:
        name: labels the stage's log, and names the file of its best weights.
        validate: a model's accuracy on validation episodes; with `None`, the last weights are kept.
    """

    def __init__(
        self,
        name: str,
        objective: Objective,
        feed: Feed,
        run: Run,
        validate: Callable[[FewShotModel], float] | None,
        validations: int,
    ) -> None:
        self.name, self.objective, self.feed, self.run, self.validate = name, objective, feed, run, validate
        self.fabric, self.recipe = run.fabric, objective.recipe
        self.seed = derived_seed(self.recipe.seed, name)
        if feed.items_per_step < self.fabric.world_size:
            raise ValueError(
                f"A step holds {feed.items_per_step} images or episodes, too few for "
                f"{self.fabric.world_size} processes. Raise batch_size or episodes_per_step."
            )
        objective.to(self.fabric.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if run.resumed is None:
            objective.begin(self._on_device(feed.load(plan))[0] for plan in feed.examples())
        if self.fabric.world_size > 1:
            self._freeze_unused()
        self.module, self.optimizer = self.fabric.setup(objective, make_optimizer(objective, self.recipe))
        if run.resumed is not None:
            self._restore(run.resumed)
            run.resumed = None
        feed.steps = run.position.steps = run.position.steps or feed.steps
        count = min(validations, feed.steps) if validate else 1
        self.validation_steps = {feed.steps * (index + 1) // count for index in range(count)}

    def train(self, pace: Pace) -> None:
        position, steps = self.run.position, self.feed.steps
        steps_per_row = min(max(1, steps // _LOG_ROWS), _MAX_STEPS_PER_ROW)
        self.module.train()
        self._validate_if_due()
        last_save = last_row = began = time.monotonic()
        images = 0
        bar = progress_bar(steps, self.name, "step", show=self.run.talks, initial=position.step)
        with bar, closing(self._batches(position.step)) as stream:
            for batches in stream:
                loaded = time.monotonic()
                sums = self._guarded_step(batches)
                overdue = self.fabric.is_global_zero and time.monotonic() - last_save >= self.run.runtime.save_every
                flags = [sum(len(batch.images) for batch in batches), overdue, *signal_flags(self.run.signals)]
                # One exchange, so that all processes save, stop or fail at the same step.
                shared: Any = self.fabric.all_reduce(torch.cat([sums, sums.new_tensor(flags)]), reduce_op="sum")
                loss, accuracy, seen, save, *signals = shared.tolist()
                if not math.isfinite(loss):
                    raise self._diverged("The loss", position.step + 1)
                position.step += 1
                position.window = [a + b for a, b in zip(position.window, (loss, accuracy, 1), strict=True)]
                images += int(seen)
                if position.step % steps_per_row == 0 or position.step == steps:
                    row = self._log_window(images / max(time.monotonic() - last_row, 1e-9))
                    bar.set_postfix_str(f"{row['images_per_second']:.0f} images/s, loss {row['loss']:.3g}", False)
                    last_row, images = time.monotonic(), 0
                bar.update()
                pace.record(began, loaded)
                if save or any(signals) or position.step in self.validation_steps:
                    self.save()
                    last_save = time.monotonic()
                if any(signals):
                    raise TrainingStopped(signals, f"step {position.step} of {steps} of {self.name}")
                if self._validate_if_due():
                    last_row, images = time.monotonic(), 0
                began = time.monotonic()

    def _guarded_step(self, batches: list[Batch]) -> Tensor:
        self._seed_step()
        cudnn = torch.backends.cudnn
        # cuDNN searches anew for each shape, which pays only where one recurs: not in episodes, nor in validation.
        tuned, cudnn.benchmark = cudnn.benchmark, self.feed.one_shape
        try:
            return self.step(batches)
        except NonFiniteError as error:  # heads refuse such maps before any loss is formed
            raise self._diverged("The network's output", self.run.position.step + 1) from error
        except torch.OutOfMemoryError as error:
            raise GemdError(
                f"A step does not fit the GPU's memory. {self.run.what_is_kept()} Share it among "
                "more --devices, or make batches or episodes smaller."
            ) from error
        finally:
            cudnn.benchmark = tuned

    def step(self, batches: list[Batch]) -> Tensor:
        """One update. Returns this process's share of the step's mean loss and accuracy."""
        batches = self._on_device(batches)
        factor = rate_factor(self.recipe, self.run.position.step, self.feed.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = factor * group["peak_lr"]
        with torch.no_grad(), self.fabric.autocast():
            guidance = self.objective.guidance(batches)
        loss, correct = self.module(batches, guidance)
        self.optimizer.zero_grad()
        # DDP averages over processes, whose shares of the step may differ in size.
        self.fabric.backward(loss * (self.fabric.world_size / self.feed.items_per_step))
        self.optimizer.step()
        return torch.stack([loss.detach(), correct]).float() / self.feed.items_per_step

    def save(self) -> None:
        """Write all that resuming needs, unless that would replace good weights with bad."""
        tensors = {
            f"{_STORED_AS[key]}.{name}": value
            for name, parameter in self.objective.named_parameters()
            for key, value in self.optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        if not all(tensor.isfinite().all() for tensor in (*self.objective.state_dict().values(), *tensors.values())):
            raise self._diverged("A weight", self.run.position.step)
        self.run.save_latest(self.objective, tensors, self.fabric.strategy.precision.state_dict())

    def _restore(self, saved: tuple[dict[str, Tensor], dict[str, Any]]) -> None:
        tensors, description = saved
        self.objective.load_saved(tensors, self.run.folder / LATEST_FILE)
        for name, parameter in self.objective.named_parameters():
            for key, prefix in _STORED_AS.items():
                if (value := tensors.get(f"{prefix}.{name}")) is not None:
                    like = torch.empty_like(value if key == "step" else parameter)
                    self.optimizer.state[parameter][key] = like.copy_(value)
        if description["precision"]:
            self.fabric.strategy.precision.load_state_dict(description["precision"])

    def _validate_if_due(self) -> bool:
        position = self.run.position
        if position.step not in self.validation_steps or position.validated == position.step:
            return False
        if self.validate is None:
            self.run.save_best(self.name, self.objective)
        else:
            if self.fabric.world_size > 1:  # each process has gathered BatchNorm statistics of its own
                for buffer in self.objective.buffers():
                    torch.distributed.broadcast(buffer, 0)
            self._keep_if_best(self.validate)
            if position.step == self.feed.steps and position.to_beat is not None and self.recipe.blends:
                self._try_blends(self.validate)
        position.validated = position.step
        self.save()
        return True

    def _keep_if_best(self, validate: Callable[[FewShotModel], float], remark: str = "") -> None:
        position = self.run.position
        try:
            accuracy = validate(self.objective.model)
        except NonFiniteError as error:
            raise self._diverged("The network's output", position.step) from error
        self.run.log_validation(self.name, accuracy, remark)
        if position.best is None or accuracy >= position.best:
            position.best = accuracy
            self.run.save_best(self.name, self.objective)

    def _try_blends(self, validate: Callable[[FewShotModel], float]) -> None:
        """start + share * (trained - start) keeps more of what the backbone knew (Wortsman et al., 2022)."""
        backbone, (start, _) = self.objective.model.backbone, self.run.read(START_FILE)
        trained = copy.deepcopy(backbone.state_dict())
        for share in self.recipe.blends:
            for name, value in backbone.state_dict().items():
                if value.is_floating_point():
                    value.copy_(start[f"backbone.{name}"].to(value).lerp(trained[name], share))
            self._keep_if_best(validate, f", {share:.0%} of the way from the start")
        backbone.load_state_dict(trained)

    def _log_window(self, images_per_second: float) -> dict[str, Any]:
        position = self.run.position
        (loss, accuracy, count), position.window = position.window, [0.0, 0.0, 0.0]
        row = {"stage": self.name, "step": position.step, "loss": loss / count, "accuracy": 100 * accuracy / count}
        row |= {"lr": self.optimizer.param_groups[0]["lr"], "images_per_second": round(images_per_second, 1)}
        self.run.log(row)
        return row

    def _seed_step(self) -> None:
        """Dropout then depends on the step alone, and a resumed run repeats it."""
        seed = derived_seed(self.seed, self.run.position.step, self.fabric.global_rank)
        torch.default_generator.manual_seed(seed)
        if self.fabric.device.type != "cpu":
            torch.get_device_module(self.fabric.device).manual_seed(seed)

    def _batches(self, start: int) -> Generator[list[Batch], None, None]:
        rank, processes = self.fabric.global_rank, self.fabric.world_size
        plans = (self.feed.plan(step, rank, processes) for step in range(start, self.feed.steps))
        device, workers = self.fabric.device, self.run.runtime.workers
        for loaded in loader(self.feed, plans, device, default_workers(device) if workers is None else workers):
            faults: list[Any] = [loaded if isinstance(loaded, Exception) else None] * processes
            if processes > 1 and self.fabric.all_reduce(torch.tensor(float(any(faults))), reduce_op="sum"):
                torch.distributed.all_gather_object(faults, faults[0])
            if fault := next(filter(None, faults), None):
                if not (step := self.run.position.step):
                    raise fault
                self.save()
                raise DataError(f"{fault} The same command then goes on from step {step}.") from fault
            yield cast("list[Batch]", loaded)

    def _on_device(self, batches: list[Batch]) -> list[Batch]:
        device, prepared = self.fabric.device, self.objective.model.backbone.prepared
        return [
            Batch(prepared(images.to(device, non_blocking=True)), targets.to(device, non_blocking=True), support)
            for images, targets, support in batches
        ]

    def _freeze_unused(self) -> None:
        """DDP waits for every trainable parameter's gradient, and some, such as a metric's, may get none."""
        batches = self._on_device(self.feed.load(self.feed.plan(0, 0, self.fabric.world_size)))
        trainable = [parameter for parameter in self.objective.parameters() if parameter.requires_grad]
        with self.fabric.autocast():
            loss, _ = self.objective.eval()(batches, None)
        for parameter, gradient in zip(trainable, torch.autograd.grad(loss, trainable, allow_unused=True), strict=True):
            parameter.requires_grad_(gradient is not None)

    def _diverged(self, what: str, step: int) -> Diverged:
        return Diverged(
            f"{what} is not finite at step {step} of {self.name}. {self.run.what_is_kept()} "
            "Train into another --out with a lower --lr or some --warmup."
        )
