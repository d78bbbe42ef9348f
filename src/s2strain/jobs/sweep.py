"""A sweep: an Optuna search through ``hyperparameter_search``."""

from torch import nn

from ..config.job import RunSettings, job_keys
from ..config.keys import Trait, Values
from ..errors import InputError, MissingLibraryError
from ..escaping import text_table
from ..key_table import key_types, with_trait
from ..logs import get_logger, say, without_bars_in_logs
from ..reporting.console import show
from ..runs.history import LineKind, eval_key, lines_of
from ..training.search import Trial
from .config_file import save_config
from .config_trainer import ConfigTrainer
from .inheritance import complete_config, output_dir
from .setup import JobSetup, set_up_job

try:
    import optuna
except ImportError as error:
    raise MissingLibraryError("sweep needs Optuna: pip install optuna") from error

from . import study

_DEFAULT_SPACE = {
    "learning_rate": {"low": 1e-5, "high": 1e-3, "log": True},
    "gradient_accumulation_steps": [1, 2, 4],
    "label_smoothing_factor": [0.0, 0.1, 0.2],
    "dropout": [0.0, 0.1, 0.2, 0.3],
}
_EVERY_TRIAL = {
    **{"eval_strategy": "steps", "eval_steps": 0.25, "eval_on_start": False},
    **{"save_strategy": "no", "load_best_model_at_end": False},
    **{"do_train": True, "do_eval": True, "do_predict": False},
}


class _SweepTrainer(ConfigTrainer):
    def _report_to_hp_search(self, trial: Trial, step: int, metrics: dict[str, float]) -> None:
        # Trials are compared at the same evaluation, as a step means more data under more accumulation.
        number = len({line["step"] for line in lines_of(self.state.log_history, LineKind.EVALUATION)})
        super()._report_to_hp_search(trial, number, metrics)


def _checked_space(given: Values | None) -> Values:
    space: Values = {key_types().own_name(key, "sweep_space"): own for key, own in (given or _DEFAULT_SPACE).items()}
    swept = with_trait(Trait.SWEPT)
    for key, values in space.items():
        if key in job_keys() and key not in swept:
            raise InputError(f"sweep_space: {key} cannot vary. Training arguments can, and {', '.join(swept)}.")
        if not (isinstance(values, list) and values) and not _is_range(values):
            raise InputError(f"sweep_space: {key} must be a list of choices, or {{low: ..., high: ..., log: true}}.")
    return space


def _is_range(bounds: object) -> bool:
    if not isinstance(bounds, dict) or not {"low", "high"} <= set(bounds) <= {"low", "high", "log"}:
        return False
    if not all(isinstance(bounds[end], int | float) for end in ("low", "high")):
        return False
    return bounds["low"] <= bounds["high"] and (bounds["low"] > 0 or not bounds.get("log"))


def _suggest(trial: optuna.Trial, space: Values) -> Values:
    def one(key: str, values: list[str | float] | Values) -> object:
        if isinstance(values, list):
            return trial.suggest_categorical(key, values)
        if isinstance(values["low"], int) and isinstance(values["high"], int):
            return trial.suggest_int(key, **values)
        return trial.suggest_float(key, **values)

    return {key: one(key, values) for key, values in space.items()}


def run_sweep(given: Values) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    settings = RunSettings.of(given)
    if settings.xla_launch:
        raise InputError("A sweep cannot use xla_launch, as transformers searches only under DDP. Use xla_spmd.")
    space = _checked_space(settings.sweep_space)
    folder = output_dir(given)
    with without_bars_in_logs(), study.study_errors(folder):
        setup = set_up_job(complete_config({**given, **_EVERY_TRIAL}, study.inheritance_of_study(folder)))
        has_dropout = any(hasattr(setup.model.config, name) for name in ("dropout", "dropout_rate"))
        if not settings.sweep_space and not has_dropout:
            del space["dropout"]
        with setup.folder.lock.held():
            _search(setup, space, given)


def _search(setup: JobSetup, space: Values, given: Values) -> None:
    args = setup.args
    key = eval_key(args.metric_for_best_model or "loss")

    def model_init(trial: optuna.Trial | None) -> nn.Module:
        chosen = {} if trial is None else _suggest(trial, space)
        if trial is not None and chosen:
            get_logger().info(f"Trial {trial.number}: {', '.join(f'{k} {show(v, 3)}' for k, v in chosen.items())}")
        return setup.load_model(changes=chosen)

    def training_arguments(trial: optuna.Trial) -> Values:
        return {name: value for name, value in _suggest(trial, space).items() if name not in job_keys()}

    settings: Values = {"direction": "maximize" if args.greater_is_better else "minimize"}
    remaining = 0
    if args.process_index == 0:
        storage = study.storage(setup.folder.path, setup.folder.lock.guards)
        settings |= {"study_name": study.NAME, "storage": storage, "load_if_exists": True}
        remaining = study.open_study(optuna.create_study(**settings), setup.config, space, setup.folder.path)
    trainer = _SweepTrainer(setup, model_init=model_init, teacher=setup.load_teacher())
    remaining = setup.backend.gather(remaining)[0]
    if remaining:
        # Seeded by the progress too, or a resumed sweep would draw its first trials again.
        seed = args.seed + setup.config.run.sweep_trials - remaining
        trainer.hyperparameter_search(
            hp_space=training_arguments,
            compute_objective=lambda metrics: metrics[key],
            n_trials=remaining,
            backend="optuna",
            hp_name=lambda trial: f"trial-{trial.number}",
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=5),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
            **settings,
        )
    if args.process_index == 0:
        _conclude(optuna.create_study(**settings), setup, given, key)


def _conclude(finished: optuna.Study, setup: JobSetup, given: Values, key: str) -> None:
    sign = -1 if setup.args.greater_is_better else 1
    scored = [trial for trial in finished.trials if trial.value is not None]
    scored.sort(key=lambda trial: (trial.state.name != "COMPLETE", sign * (trial.value or 0)))
    if not scored or scored[0].state.name != "COMPLETE":
        raise InputError("No trial has ended with a score, as happens if all diverge. Narrow sweep_space.")
    names = list(finished.best_params)
    rows = []
    for trial in scored:
        cells = [show(trial.params.get(name), 3) for name in names]
        rows.append([str(trial.number), show(trial.value, setup.args.metric_digits), trial.state.name.lower(), *cells])
    header = ["trial", key.removeprefix("eval_"), "state", *names]
    say(f"\n{text_table(header, rows, ['left'] * len(header))}")
    folder = setup.folder.path
    kept = {name: value for name, value in given.items() if not name.startswith("sweep_")}
    save_config({**kept, **finished.best_params, "output_dir": str(folder / "best")}, folder / "best.yaml")
    say(f"\nTrain the best one with: s2strain train {folder / 'best.yaml'}")
