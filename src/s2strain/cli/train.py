"""``s2strain train``."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, set_seed

from ..checkpoints.folders import list_checkpoints
from ..metrics.text import decode
from ..reporting.console import say, show
from ..reporting.files import replace_file
from ..reporting.logger import get_logger
from ..reporting.records import printable
from ..trainer import Seq2SeqTrainer
from .config import load_config, save_config
from .model import load_model
from .setup import Setup, make_job, prepare

RESOLVED_CONFIG = "s2strain_config.yaml"
# Changing these between two runs in one folder does not change what is being trained.
_FREE_PREFIXES = (
    *("logging_", "log_", "report_to", "disable_", "run_name", "hub_", "push_", "sweep_", "cache_dir", "output_dir"),
    *("eval", "test_", "validation_", "do_", "generation_", "metric", "max_eval", "max_predict", "per_device_eval"),
    *("fast_decoding", "save_", "resume_", "ignore_data_skip", "dataloader_", "num_train_epochs", "max_steps"),
)
_SHOWN_SAMPLES = 3


class _Samples(TrainerCallback):
    latest: Any = ()
    evaluated = False

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.evaluated = True

    def on_samples(self, args: Any, state: Any, model: Any, prefix: str, samples: Any) -> None:
        self.latest = samples


def main(options: argparse.Namespace) -> None:
    values = load_config(options.config, options.flags)
    if make_job(values).xla_launch:
        try:
            import torch_xla
        except ImportError as error:
            raise ImportError("xla_launch needs torch-xla: install the build that matches your torch.") from error
        torch_xla.launch(_run_as_rank, args=(values,))
    else:
        run(values)


def _run_as_rank(index: int, values: dict[str, Any]) -> None:
    run(values)


def _should_resume(setup: Setup) -> Any:
    """A checkpoint in the folder is resumed if it comes from the same config."""
    folder = Path(setup.args.output_dir)
    if (asked := setup.values.get("resume_from_checkpoint")) is not None or not list_checkpoints(folder):
        return asked
    earlier = load_config(str(folder / RESOLVED_CONFIG), []) if (folder / RESOLVED_CONFIG).exists() else {}
    keys = sorted(key for key in {*earlier, *setup.values} if not key.startswith(_FREE_PREFIXES))
    if changed := [key for key in keys if earlier.get(key) != setup.values.get(key)]:
        difference = f"another {', '.join(changed)}" if earlier else "no saved config"
        raise ValueError(
            f"{folder} holds checkpoints of a run with {difference}. Choose another output_dir, or pass "
            "--resume_from_checkpoint true to continue that run, or false to start again."
        )
    get_logger().info(f"Resuming the run in {folder}.")
    return True


def run(values: dict[str, Any]) -> None:
    setup = prepare(values)
    args, data, samples = setup.args, setup.data, _Samples()
    resume = _should_resume(setup) if "train" in data else None
    set_seed(args.seed)
    model = load_model(setup.job, setup.config, setup.tokenizer)
    trainer = Seq2SeqTrainer(model, callbacks=[samples], **setup.trainer_options())
    if "train" in data:
        if args.should_save:
            save_config(setup.values, Path(args.output_dir, RESOLVED_CONFIG))
        trainer.save_metrics("train", trainer.train(resume).metrics)
        trainer.save_model()
    if "validation" in data:
        metrics = (_last_evaluation(trainer) if samples.evaluated else None) or trainer.evaluate()
        trainer.save_metrics("eval", metrics)
        if trainer.is_world_process_zero():
            _summarise(trainer, setup, metrics, samples.latest)
    if "test" in data:
        _predict(trainer, setup)
    get_logger().info(f"Everything is in {args.output_dir}.")
    trainer.accelerator.end_training()


def _last_evaluation(trainer: Seq2SeqTrainer) -> dict[str, Any] | None:
    """Training's last evaluation, if it was of the final weights and the whole set."""
    if trainer.args.eval_subset_size is not None or trainer.args.load_best_model_at_end:
        return None
    lines = (line for line in reversed(trainer.state.log_history) if line["step"] == trainer.state.global_step)
    return next(({k: v for k, v in line.items() if k != "step"} for line in lines if "eval_runtime" in line), None)


def _summarise(trainer: Seq2SeqTrainer, setup: Setup, metrics: dict[str, Any], samples: Any) -> None:
    for sample in samples[:_SHOWN_SAMPLES]:
        say("")
        for name, text in sample.items():
            text = printable(text if isinstance(text, str) else text[0])
            say(f"{name:<11}{textwrap.shorten(text, 300, placeholder=' ...') or text[:300]}")
    first: Any = next((line for line in trainer.state.log_history if "eval_runtime" in line), {})
    compare = first.get("step") == 0 and trainer.state.global_step > 0 and setup.args.eval_subset_size is None
    say("")
    for key in setup.metrics.keys if setup.metrics else ["loss"]:
        before = (
            f"{show(first[f'eval_{key}'], setup.args.metric_digits)} -> " if compare and f"eval_{key}" in first else ""
        )
        say(f"{key:<11}{before}{show(metrics[f'eval_{key}'], setup.args.metric_digits)}")


def _predict(trainer: Seq2SeqTrainer, setup: Setup) -> None:
    output = trainer.predict(setup.data["test"])
    trainer.log_metrics("test", output.metrics)
    trainer.save_metrics("test", output.metrics)
    if setup.args.should_save:
        texts = decode(setup.tokenizer, output.predictions)
        # One line for each prediction, so that the file pairs with its sources.
        replace_file(
            Path(setup.args.output_dir, "generated_predictions.txt"),
            (" ".join(text.splitlines()) + "\n" for text in texts),
        )
