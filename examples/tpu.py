"""translate.py on all chips of a TPU host. Takes its flags.

python examples/tpu.py --data pairs.jsonl --output_dir runs/tpu --bf16              # a process for each chip
python examples/tpu.py --data pairs.jsonl --output_dir runs/tpu --bf16 --xla_spmd   # one process for all
"""

import sys

import torch_xla
from translate import main


def run(index):
    main()


if __name__ == "__main__":
    if "--xla_spmd" in sys.argv:
        main()
    else:
        torch_xla.launch(run)
