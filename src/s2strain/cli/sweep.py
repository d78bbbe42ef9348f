"""``s2strain sweep``: an Optuna search through ``hyperparameter_search``."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ..arguments import Seq2SeqTrainingArguments
from ..errors import InputError, MissingLibraryError
from ..logs import get_logger
from ..models.loading import load_model
from ..reporting.console import say, show
from ..reporting.records import evaluation_prefix
from ..runs.history import eval_key
from ..trainer import Seq2SeqTrainer
from .config import config_keys, load_config, save_config
from .job import JOB_KEYS
from .setup import Setup, make_job, prepare
from .values import Values

if TYPE_CHECKING:
    import optuna

    from ..training.search import Trial

FORMAT = 1
_DEFAULT_SPACE = {
    "learning_rate": {"low": 1e-5, "high": 1e-3, "log": True},
    "gradient_accumulation_steps": [1, 2, 4],
    "label_smoothing_factor": [0.0, 0.1, 0.2],
    "dropout": [0.0, 0.1, 0.2, 0.3],
}
_MODEL_KEYS = ("dropout", "attention_dropout", "activation_dropout", "lora_r", "lora_alpha", "lora_dropout")


class _Trainer(Seq2SeqTrainer):
    def _report_to_hp_search(self, trial: "Trial", step: int, metrics: dict[str, float]) -> None:
        # Trials are compared at the same evaluation, as a step means more data under more accumulation.
        number = len({line["step"] for line in self.state.log_history if evaluation_prefix(line) is not None})
        super()._report_to_hp_search(trial, number, metrics)


def _checked_space(given: Values | None) -> Values:
    space: Values = {
        config_keys().own_name(key, "sweep_space"): values for key, values in (given or _DEFAULT_SPACE).items()
    }
    for key, values in space.items():
        if key in JOB_KEYS and key not in _MODEL_KEYS:
            raise InputError(f"sweep_space: {key} cannot vary. Training arguments can, and {', '.join(_MODEL_KEYS)}.")
        bounded = isinstance(values, dict) and {"low", "high"} <= set(values) <= {"low", "high", "log"}
        if not (isinstance(values, list) and values) and not (bounded and _is_range(values)):
            raise InputError(f"sweep_space: {key} must be a list of choices, or {{low: ..., high: ..., log: true}}.")
    return space


def _is_range(bounds: Values) -> bool:
    low, high = bounds["low"], bounds["high"]
    return (
        all(isinstance(end, int | float) for end in (low, high)) and low <= high and (low > 0 or not bounds.get("log"))
    )


def _suggest(trial: "optuna.Trial", space: Values) -> Values:
    def one(key: str, values: list[str | float] | Values) -> object:
        if isinstance(values, list):
            return trial.suggest_categorical(key, values)
        whole = isinstance(values["low"], int) and isinstance(values["high"], int)
        return (trial.suggest_int if whole else trial.suggest_float)(key, **values)

    return {key: one(key, values) for key, values in space.items()}


def _open_study(setup: Setup, space: Values, settings: Values) -> int:
    """Returns the number of trials still to run."""
    import optuna

    study = optuna.create_study(**settings)
    varying = {*space, "output_dir", "sweep_trials", "sweep_space", "hub_token", "cache_dir", "disable_tqdm"}
    identity = {"space": space, **{key: value for key, value in setup.values.items() if key not in varying}}
    if (found := study.user_attrs.get("format", FORMAT)) != FORMAT:
        raise InputError(f"The study in {setup.args.output_dir} has format {found}, not {FORMAT}: upgrade s2strain.")
    earlier = study.user_attrs.get("config", identity) if study.trials else identity
    if changed := sorted(key for key in {*earlier, *identity} if earlier.get(key) != identity.get(key)):
        raise InputError(
            f"{setup.args.output_dir} holds a study with another {', '.join(changed)}. Choose another output_dir."
        )
    study.set_user_attr("format", FORMAT)
    study.set_user_attr("config", identity)
    states = optuna.trial.TrialState
    for trial in study.get_trials(states=[states.RUNNING]):
        study.tell(trial.number, state=states.FAIL)
        study.enqueue_trial(trial.params)
    return max(setup.job.sweep_trials - len(study.get_trials(states=[states.COMPLETE, states.PRUNED])), 0)


def main(options: argparse.Namespace) -> None:
    try:
        import optuna
    except ImportError as error:
        raise MissingLibraryError("sweep needs Optuna: pip install optuna") from error
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    values = load_config(options.config, options.flags)
    if make_job(values).xla_launch:
        raise InputError("A sweep cannot use xla_launch, as transformers searches only under DDP. Use xla_spmd.")
    space = _checked_space(make_job(values).sweep_space)
    schedule = {"eval_strategy": "steps", "eval_steps": 0.25, "save_strategy": "no", "load_best_model_at_end": False}
    setup = prepare(
        {**values, **schedule, "eval_on_start": False, "do_train": True, "do_eval": True, "do_predict": False}
    )
    if not setup.job.sweep_space and not any(hasattr(setup.config, name) for name in ("dropout", "dropout_rate")):
        del space["dropout"]
    with setup.folder.lock.held():
        _search(setup, space, values)


def _search(setup: Setup, space: Values, values: Values) -> None:
    import optuna

    args, folder, options = setup.args, setup.folder.path, setup.trainer_options()
    key = eval_key(args.metric_for_best_model or "loss")

    def model_init(trial: "optuna.Trial | None") -> nn.Module:
        chosen = {} if trial is None else _suggest(trial, space)
        job = replace(setup.spec, **{name: value for name, value in chosen.items() if name in _MODEL_KEYS})
        if trial is not None and chosen:
            get_logger().info(f"Trial {trial.number}: {', '.join(f'{k} {show(v, 3)}' for k, v in chosen.items())}")
        return load_model(job, setup.config, setup.processor)

    settings: Values = {
        "study_name": "s2strain",
        "storage": f"sqlite:///{(folder / 'study.db').resolve()}",
        "load_if_exists": True,
        "direction": "maximize" if args.greater_is_better else "minimize",
    }
    remaining = _open_study(setup, space, settings) if args.process_index == 0 else 0
    trainer = _Trainer(model_init=model_init, teacher=setup.load_teacher(), **options)
    remaining = setup.backend.gather(remaining)[0]
    if remaining:
        trainer.hyperparameter_search(
            hp_space=lambda trial: {
                name: value for name, value in _suggest(trial, space).items() if name not in _MODEL_KEYS
            },
            compute_objective=lambda metrics: metrics[key],
            n_trials=remaining,
            backend="optuna",
            hp_name=lambda trial: f"trial-{trial.number}",
            # Seeded by the progress too, or a resumed sweep would draw its first trials again.
            sampler=optuna.samplers.TPESampler(seed=args.seed + setup.job.sweep_trials - remaining, n_startup_trials=5),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
            **settings,
        )
    if args.process_index == 0:
        _conclude(optuna.create_study(**settings), values, folder, key, args)
    trainer.accelerator.end_training()


def _conclude(study: "optuna.Study", values: Values, folder: Path, key: str, args: Seq2SeqTrainingArguments) -> None:
    sign = -1 if args.greater_is_better else 1
    scored = [trial for trial in study.trials if trial.value is not None]
    scored.sort(key=lambda trial: (trial.state.name != "COMPLETE", sign * (trial.value or 0)))
    names = list(study.best_params)
    table = [["trial", key.removeprefix("eval_"), "state", *names]]
    for trial in scored:
        cells = [show(trial.params.get(name), 3) for name in names]
        table.append([str(trial.number), show(trial.value, args.metric_digits), trial.state.name.lower(), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say("\n".join(["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)]))
    kept = {name: value for name, value in values.items() if not name.startswith("sweep_")}
    save_config({**kept, **study.best_params, "output_dir": str(folder / "best")}, folder / "best.yaml")
    say(f"\nTrain the best one with: s2strain train {folder / 'best.yaml'}")
