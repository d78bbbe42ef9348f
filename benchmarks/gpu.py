"""The docs' table for a GPU: generation and training in float32 and bf16, with a model that needs no download."""

import time

import common
import generation
import training
from worker import CallFailed, Worker

HEADER = ["", "Against stock", "Against tuned stock", "Against no graphs", "Peak MiB, stock → s2strain", "Same text"]
# Of all the time, so that a case that hangs leaves some for the others.
_LARGEST_SHARE = 0.4


def generation_line(flags):
    results = generation.compare(generation.make_parser().parse_args([*flags, "--skip", "decoding", "mkl"]))
    ours = results["s2strain"]
    stock = results["stock"]
    others = [results.get(name) for name in ("stock", "tuned stock", "s2strain, no graphs")]
    speeds = [common.ratios(other.seconds, ours.seconds) if other else "-" for other in others]
    return [*speeds, f"{stock.mebibytes:.0f} → {ours.mebibytes:.0f}", generation.same_share(ours.texts, stock.texts)]


def training_line(flags):
    stock, grouped, ours, *_ = training.compare(training.make_parser().parse_args(flags)).values()
    speeds = [common.ratios(other.epoch, ours.epoch) for other in (stock, grouped)]
    return [*speeds, "-", f"{max(stock.mebibytes):.0f} → {max(ours.mebibytes):.0f}", "-"]


def make_parser():
    parser = common.make_parser(__doc__)
    parser.add_argument("--model", choices=common.SHAPES, default="random-base")
    parser.add_argument("--rows", type=int, default=256, help="to generate for; an epoch has eight times as many")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--compile-seconds", type=int, default=75, help="for tuned stock, in the last case alone")
    parser.add_argument("--seconds", type=int, default=420, help="for all cases; one that needs more is ended")
    return parser


def list_cases(options):
    shared = [f"--{name}={getattr(options, name)}" for name in ("model", "batch", "rounds")]
    predict = [*shared, f"--rows={options.rows}", "--compile-seconds=0"]
    train = [*shared, f"--rows={8 * options.rows}", f"--eval-rows={options.batch}"]
    return {
        "`predict`, greedy, float32": (generation_line, predict),
        "An epoch, only the import changed, bf16": (training_line, [*train, "--bf16"]),
        "`predict`, beam 4, bf16": (generation_line, [*predict, "--bf16", "--beams=4"]),
        "An epoch, only the import changed, float32": (training_line, train),
        # Last, since a compilation that is cut short may leave anything behind.
        "`predict`, greedy, bf16": (
            generation_line,
            [*predict, "--bf16", f"--compile-seconds={options.compile_seconds}"],
        ),
    }


def main():
    options = make_parser().parse_args()
    deadline = time.monotonic() + options.seconds
    common.describe_machine()
    lines = []
    is_complete = True
    with Worker() as worker:
        for name, (line, flags) in list_cases(options).items():
            print(f"\n## {name}")
            seconds = min(deadline - time.monotonic(), _LARGEST_SHARE * options.seconds)
            try:
                if seconds <= 0:
                    raise CallFailed("out of time")
                cells = worker.call(line, flags, seconds=seconds)
            except CallFailed as reason:
                cells = [reason, *"----"]
                is_complete = False
            lines.append([name, *cells])
            print(common.table(HEADER, lines[-1:]))
    print("\n## For docs/benchmarks.md\n\nFor training, tuned stock is `group_by_length`.")
    common.describe_machine()
    print(common.table(HEADER, sorted(lines)))
    if not is_complete:
        raise SystemExit("Some cases have no figures.")


if __name__ == "__main__":
    main()
