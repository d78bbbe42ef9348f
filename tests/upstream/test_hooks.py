import ast
import inspect
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import toys
import transformers as hf

import s2strain
from s2strain.upstream import hooks
from s2strain.upstream.patches import shadow
from s2strain.upstream.threads import shadow_in_thread

LISTED = {hook.name for hook in (*hooks.HOOKS, *hooks.HOOKS_IF_IMPORTED)}
OVERRIDES = [
    name
    for name, value in vars(s2strain.Seq2SeqTrainer).items()
    if inspect.isfunction(value) and hasattr(hf.Seq2SeqTrainer, name)
]
PRIVATE_OVERRIDES = [name for name in OVERRIDES if name.startswith("_") and not name.endswith("__")]


@pytest.mark.parametrize("name", PRIVATE_OVERRIDES)
def test_a_renamed_hook_is_an_error_that_names_it_and_the_versions(name, monkeypatch):
    monkeypatch.delattr(hf.Trainer, name)
    with pytest.raises(ImportError, match=rf"Trainer\.{name}, which does not exist.*{hf.__version__}.*5\.17 to"):
        toys.trainer()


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
    monkeypatch.setattr(hooks, "HOOKS", (hook,))
    with pytest.raises(ImportError, match=fault):
        toys.trainer()


def test_every_private_name_that_the_source_uses_is_listed():
    own, used = set(), set(PRIVATE_OVERRIDES)
    for path in Path(s2strain.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                own.add(node.name)
            elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
                own.add(getattr(node, "attr", None) or node.id)
            elif isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.keyword) and node.arg:
                used.add(node.arg)
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    # Named tuples and the standard library, a keyword of save_model's that is part of its public signature, and a
    # kernel that is looked for before it is used.
    exempt = {"_replace", "_asdict", "_fields", "_exit", "_internal_call", "_linear_pointwise"}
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
    for steps, resume in ((1, None), (2, True)):
        toys.trainer(None, rows, rows, max_steps=steps, **options).train(resume)
    called_by_users = {"predict", "hyperparameter_search", "log_metrics", "save_metrics", "push_to_hub"}
    called_by_users.add("create_model_card")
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
