import ast
import inspect
import re
import threading
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toys
import transformers as hf

import s2strain
from s2strain.batching import lengths
from s2strain.reporting import trackers
from s2strain.training import preflight
from s2strain.upstream import engines, hooks
from s2strain.upstream.hooks import Feature
from s2strain.upstream.internals import float32_modules, forget_preparation, is_split_by_node
from s2strain.upstream.patches import shadow
from s2strain.upstream.threads import shadow_in_thread

LISTED = {hook.name for group in (*hooks.HOOKS.values(), hooks.OPTIONAL_HOOKS) for hook in group}
ROWS = toys.rows(4)
OVERRIDES = [
    name
    for name, value in vars(s2strain.Seq2SeqTrainer).items()
    if inspect.isfunction(value) and hasattr(hf.Seq2SeqTrainer, name)
]
PRIVATE_OVERRIDES = [name for name in OVERRIDES if name.startswith("_") and not name.endswith("__")]


@pytest.mark.parametrize("name", PRIVATE_OVERRIDES)
def test_a_renamed_hook_is_an_error_that_names_it_and_the_versions(name, monkeypatch):
    monkeypatch.delattr(hf.Trainer, name)
    (feature,) = (feature for feature, group in hooks.HOOKS.items() if name in {hook.name for hook in group})
    with pytest.raises(ImportError, match=rf"Trainer\.{name}, which does not exist.*{hf.__version__}.*5\.17 to"):
        toys.trainer()
        hooks.require_hooks(feature)


def test_changed_parameters_are_an_error_and_a_pass_through_wrapper_is_none(monkeypatch):
    original = hf.Trainer._evaluate
    monkeypatch.setattr(hf.Trainer, "_evaluate", lambda self, *args, **kwargs: original(self, *args, **kwargs))
    toys.trainer()
    monkeypatch.setattr(hf.Trainer, "_evaluate", lambda self, ignore_keys_for_eval, trial, skip_scheduler: None)
    with pytest.raises(ImportError, match=r"_evaluate, which takes \(ignore_keys_for_eval, trial"):
        toys.trainer()


@pytest.mark.parametrize(
    ("hook", "fault"),
    [
        # It exists, and only users call it.
        (hooks.Hook("transformers.trainer:Trainer", "hyperparameter_search", "", overridden=True), "is never called"),
        (hooks.Hook("transformers.trainer:Trainer", "_last_step_logged"), "does not exist"),
        (hooks.Hook("accelerate.gone", "_name"), "does not exist in the installed accelerate"),
    ],
)
def test_a_hook_that_upstream_no_longer_uses_is_an_error(hook, fault, monkeypatch):
    monkeypatch.setitem(hooks.HOOKS, Feature.TRAINER, (hook,))
    with pytest.raises(ImportError, match=fault):
        toys.trainer()


def rename_hooks(monkeypatch, *features):
    for feature in features:
        monkeypatch.setitem(hooks.HOOKS, feature, (replace(hooks.HOOKS[feature][0], name="_renamed"),))


@pytest.mark.parametrize("feature", Feature)
def test_the_installed_libraries_have_every_hook(feature):
    if feature is Feature.XLA and find_spec("torch_xla") is None:
        pytest.skip("needs torch-xla")
    assert hooks.missing_hook(feature) is None


def test_a_trainer_needs_no_hook_of_another_feature_and_fast_paths_fall_back(monkeypatch, said, request):
    import datasets

    def results():
        rows = datasets.Dataset.from_list(ROWS).shuffle(0)
        options = {"sortish_sampler": True, "per_device_train_batch_size": 2, "predict_with_generate": True}
        run = toys.trainer(None, rows, max_steps=2, **options)
        loss = run.train().training_loss
        output = run.predict(rows, max_length=6)
        return pytest.approx([loss, output.metrics["test_loss"]]), toys.trimmed(output.predictions)

    losses, tokens = results()
    rename_hooks(monkeypatch, *set(Feature) - {Feature.TRAINER})
    monkeypatch.delattr(hf.trainer, "deepspeed_load_checkpoint")
    lengths.reads_arrow_directly.cache_clear()
    request.addfinalizer(lengths.reads_arrow_directly.cache_clear)
    slow_losses, slow_tokens = results()
    assert slow_losses.expected == losses and slow_tokens == tokens
    assert sorted(line.partition(":")[0] for line in said("_renamed")) == [
        "Gradients are scaled one by one",
        "Rows are measured one by one",
        "The encoder runs again for the loss",
        "The fast decoder falls back to model.generate",
        "The lean loss falls back to full logits",
    ]


def test_t5_steps_through_its_own_forward_without_its_hook(monkeypatch, said):
    rename_hooks(monkeypatch, Feature.T5_ADAPTER)
    output = toys.trainer(predict_with_generate=True).predict(ROWS, max_length=6)
    assert toys.trimmed(output.predictions) == toys.generated(toys.model(), ROWS, max_length=6)
    assert len(said("own forward: s2strain relies on")) == 1


def stream():
    import datasets

    return datasets.Dataset.from_list(ROWS).to_iterable_dataset()


def engine(fsdp):
    return SimpleNamespace(is_fsdp_enabled=fsdp, is_deepspeed_enabled=not fsdp)


@pytest.mark.parametrize(
    ("feature", "use"),
    [
        (Feature.SACREBLEU, lambda: s2strain.TextMetrics("bleu").score(["a b"], ["a b"])),
        (Feature.CASTING, lambda: float32_modules(toys.model(), torch.float16)),
        (Feature.DDP, lambda: forget_preparation(toys.model())),
        (Feature.SPLIT_STREAMS, lambda: is_split_by_node(stream())),
        (Feature.PUSHING, lambda: preflight.check_set_up(SimpleNamespace(push_to_hub=True), toys.model(), 1)),
        (Feature.SEARCH, lambda: toys.trainer().hyperparameter_search()),
        (Feature.WANDB, trackers.Wandb),
        (Feature.TENSORBOARD, trackers.TensorBoard),
        (Feature.FSDP, lambda: engines.require_engine_hooks(engine(fsdp=True))),
        (Feature.DEEPSPEED, lambda: engines.require_engine_hooks(engine(fsdp=False))),
    ],
)
def test_a_feature_without_its_hook_is_an_error_where_it_starts(feature, use, monkeypatch):
    rename_hooks(monkeypatch, feature)
    with pytest.raises(ImportError, match=rf"For {feature.value}, s2strain relies on .*_renamed"):
        use()


def names_in_strings(node, in_upstream):
    """Any string in upstream/ that is a name, and elsewhere those with which an attribute is looked up."""
    candidates = []
    if in_upstream:
        candidates = [node]
    elif isinstance(node, ast.Call) and re.match(r"(get|set|has|del)attr$|vars\(.*\)\.\w+$", ast.unparse(node.func)):
        candidates = node.args[:2]
    elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
        candidates = [node.slice]
    strings = [each.value for each in candidates if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    return {string.removesuffix(".") for string in strings if re.fullmatch(r"\w+\.?", string)}


@pytest.mark.parametrize("source", ["hasattr(a, '_b')", "getattr(a, '_b', 1)", "vars(a)['_b']", "vars(a).pop('_b')"])
def test_the_scan_finds_names_in_strings(source):
    assert names_in_strings(ast.parse(source).body[0].value, in_upstream=False) == {"_b"}


def test_every_private_name_that_the_source_uses_is_listed():
    own, used = set(), set(PRIVATE_OVERRIDES)
    for path in Path(s2strain.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            used |= names_in_strings(node, path.parent.name == "upstream")
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(getattr(node, "attr", None) or node.id)
            elif isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.keyword) and node.arg:
                used.add(node.arg)
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    # Named tuples and the standard library, a keyword of save_model's that is part of its public signature, and the
    # end of several names.
    exempt = {"_replace", "_asdict", "_fields", "_exit", "_internal_call", "_hooks"}
    assert {"_hf_hook", "_use_kernels", "_fsdp_wrapped_module"} <= private
    assert private - (own - set(PRIVATE_OVERRIDES)) - exempt - LISTED == set()


def test_upstream_calls_every_override_in_a_real_run(monkeypatch):
    called = set()

    def recording(name, method):
        def record(*args, **kwargs):
            called.add(name)
            return method(*args, **kwargs)

        return record

    for name in OVERRIDES:
        monkeypatch.setattr(s2strain.Seq2SeqTrainer, name, recording(name, vars(s2strain.Seq2SeqTrainer)[name]))
    rows, options = toys.rows(8), {"eval_strategy": "epoch", "save_strategy": "epoch", "compute_metrics": lambda _: {}}
    options["load_best_model_at_end"] = True
    for steps, resume in ((1, None), (2, True)):
        toys.trainer(None, rows, rows, max_steps=steps, **options).train(resume)
    called_by_users = {"predict", "hyperparameter_search", "log_metrics", "save_metrics", "push_to_hub"}
    called_by_users |= {"create_model_card", "save_state"}
    assert set(OVERRIDES) - called == called_by_users


def test_a_patch_needs_a_name_that_exists_and_leaves_no_trace():
    net = toys.model()
    before = dict(vars(net))
    with pytest.raises(AttributeError, match="cannot patch fowrard"), shadow(net, training=True, fowrard=None):
        pass
    with pytest.raises(KeyError), shadow(net, forward=len, training=True):
        assert net.forward is len and net.training
        raise KeyError
    assert vars(net) == before


def test_threads_that_patch_one_function_see_their_own_patch_and_leave_none():
    module, inside, seen = SimpleNamespace(name=str.lower), threading.Barrier(3), {}

    def rank(suffix, leaves_after):
        with shadow_in_thread(module, "name", lambda name: lambda text: name(text) + suffix):
            inside.wait()
            inside.wait()
            if leaves_after is not None:
                leaves_after.join()
            seen[suffix] = module.name("RANK")

    first = threading.Thread(target=rank, args=("0", None))
    second = threading.Thread(target=rank, args=("1", first))
    for thread in (first, second):
        thread.start()
    inside.wait()
    assert module.name("RANK") == "rank"
    inside.wait()
    second.join()
    assert seen == {"0": "rank0", "1": "rank1"} and module.name is str.lower
