"""Two ranks under a real ``torch_xla.launch``. Usage: launched.py SCENARIO, or launched.py train CONFIG FLAG...

RANKS_ARE is "threads" or "processes". XLA's CPU device has one process, and its collectives meet only within one
executable. So two collectives are replaced by an exchange of files, and for processes, the count of chips and the
ranks' numbers are replaced too. Like a TPU's, these collectives wait for ever.
"""

import json
import os
import pickle
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
import toys
import transformers as hf

import s2strain
from s2strain.files import replacing

ROWS = toys.rows(13)
IN_PROCESSES = os.environ["RANKS_ARE"] == "processes"
rounds = Counter()
FIRST_VARIABLES = set(os.environ)
removed_variables = set()


def exchange(tensors):
    rank = xr.global_ordinal()
    rounds[rank] += 1
    paths = [Path(f"exchange-{os.environ['JOB']}/{rounds[rank]}.{each}") for each in range(2)]
    torch_xla.sync()
    with replacing(paths[rank]) as draft:
        draft.write_bytes(pickle.dumps([tensor.detach().cpu() for tensor in tensors]))
    while not paths[1 - rank].exists():
        time.sleep(0.002)
    return list(zip(*(pickle.loads(path.read_bytes()) for path in paths), strict=True))


@torch.no_grad()
def all_reduce(kind, inputs, scale=1.0, **_):
    assert kind == "sum"
    if isinstance(inputs, torch.Tensor):
        return (sum(exchange([inputs])[0]) * scale).to(inputs.device, inputs.dtype)
    for tensor, parts in zip(inputs, exchange(inputs), strict=True):
        tensor.copy_((sum(parts) * scale).to(tensor.device, tensor.dtype))
    return inputs


xm.all_reduce = all_reduce
xm.all_gather = lambda value, dim=0, **_: torch.cat(exchange([value])[0], dim).to(value.device)
if IN_PROCESSES:
    xr.world_size = lambda: 2
    xr.global_ordinal = xr.process_index = lambda: int(os.environ["PJRT_LOCAL_PROCESS_RANK"])


def note_removed_variables(event, arguments):
    """Now and then, that crashes the other rank's thread."""
    if event == "os.unsetenv" and threading.current_thread() is not threading.main_thread():
        removed_variables.add(os.fsdecode(arguments[0]))


sys.addaudithook(note_removed_variables)


def trainer(net=None, **options):
    defaults = {"sortish_sampler": True, "xla_buckets": 1, "per_device_train_batch_size": 4, "use_cpu": False}
    return toys.trainer(net or hf.AutoModelForSeq2SeqLM.from_pretrained("model"), ROWS, **{**defaults, **options})


def script(rank):
    """Seeds nothing, and loads the model before there are any arguments."""
    import peft

    tracker = s2strain.init_wandb(project="tests")
    s2strain.get_logger().info("said once")
    nets = [hf.AutoModelForSeq2SeqLM.from_pretrained("model") for _ in range(8)]
    tied = all(net.lm_head.weight is net.shared.weight for net in nets)
    net = peft.get_peft_model(nets[0], peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, init_lora_weights=False))
    options = {"gradient_accumulation_steps": 2, "max_steps": 1, "logging_steps": 1, "metric_digits": 9}
    run = trainer(net, predict_with_generate=True, report_to="wandb", learning_rate=0.01, **options)
    before = run.evaluate(ROWS, max_length=6)["eval_loss"]
    run.save_model("first")
    run.train()
    run.save_model("last")
    ids = toys.trimmed(run.predict(ROWS, max_length=6).predictions)
    tracker.log({"own": rank})
    tracker.finish()
    run.accelerator.wait_for_everyone()
    result = {
        "tied": tied,
        "removed variables": sorted(removed_variables & FIRST_VARIABLES),
        "weights": [parameter.cpu().sum().item() for parameter in net.parameters()],
        "step": [before, *toys.logged(run, "loss"), *toys.logged(run, "grad_norm"), run.state.tokens_seen],
        "ids": ids,
        "flos": run.state.total_flos / run.model.num_parameters(exclude_embeddings=True) / 6,
        "patched": type(hf.masking_utils.is_tracing).__name__,
    }
    Path(f"script.{rank}.json").write_text(json.dumps(result))


class Marker(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        Path("stepping").touch()


def endless(rank):
    trainer(callbacks=[Marker()], max_steps=10**6, save_strategy="steps", save_steps=10**6, logging_steps=10**6).train()
    Path("went on").touch()


def failure(rank):
    class Failing(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if rank == 1:
                raise KeyError("only on rank 1")

    trainer(callbacks=[Failing()], max_steps=9, save_strategy="steps").train()


if __name__ == "__main__":
    os.environ["JOB"] = str(os.getpid())
    if IN_PROCESSES:
        chips = SimpleNamespace(physical_chip_count=lambda: 2)
        torch_xla._internal.pjrt.plugins = SimpleNamespace(using_dynamic_plugins=lambda: True, default=lambda: chips)
    if sys.argv[1] == "train":
        from s2strain.cli import main

        main()
    else:
        torch_xla.launch(globals()[sys.argv[1]])
