"""The flags of all commands."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

import easy_debug
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import suggestion
from easy_debug.schema.levels import LEVEL_NAMES

_STATUS = "exit status: 0 identical or close, 1 different, 2 inconclusive"
_ATTEMPT = "of a restarted job, from 0; by default the newest"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = ""
        if match := re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message):
            hint = suggestion(match[1], re.findall(r"[\w-]+", match[2]))
        raise EasyDebugError(f"{message}.{hint} See `{self.prog} --help`.")


def _command(
    commands: Any, name: str, summary: str, *examples: str, status: bool = False
) -> argparse.ArgumentParser:
    epilog = "\n".join(
        ["examples:", *(f"  {example}" for example in examples), *(["", _STATUS] if status else [])]
    )
    formatter = argparse.RawDescriptionHelpFormatter
    return commands.add_parser(
        name, help=summary, description=summary, epilog=epilog, formatter_class=formatter, allow_abbrev=False
    )


def _filters(parser: argparse.ArgumentParser, names: bool = True, ranks: bool = True) -> None:
    parser.add_argument("--steps", metavar="S", help="only these steps, such as 0,4-7 or 100- or */50")
    if ranks:
        parser.add_argument("--ranks", metavar="R", help="only these ranks")
    if names:
        parser.add_argument("--include", metavar="PATTERN", action="append", help="only names that match")
        parser.add_argument("--exclude", metavar="PATTERN", action="append", help="no names that match")


def _reading(parser: argparse.ArgumentParser) -> None:
    _filters(parser)
    parser.add_argument("--attempt", type=int, metavar="N", help=_ATTEMPT)
    parser.add_argument(
        "--allow-pickle", action="store_true", help="import the classes in a pickle, which runs its code"
    )


def _reporting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--layout",
        metavar="PATTERN=LAYOUT",
        action="append",
        help="replicated, local, distinct, Shard(dim) or Partial()",
    )
    parser.add_argument(
        "--ignore",
        metavar="CODE[=PATTERN]",
        action="append",
        help="silence a rule, or only for names that match; see explain",
    )
    parser.add_argument("--strict", action="store_true", help="count suspicions as findings")
    parser.add_argument("--detailed", action="store_true", help="list every difference and warning")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", help="also write the report as a page")


def _judging(parser: argparse.ArgumentParser) -> None:
    _reading(parser)
    parser.add_argument("--workers", type=int, metavar="N", help="use N of this machine's cores")
    parser.add_argument("--dask", metavar="ADDRESS", help="use the Dask cluster with this scheduler")
    _reporting(parser)


def _against_baseline(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance", metavar="PATTERN=ERROR", action="append", help="the relative error allowed for these names"
    )
    parser.add_argument(
        "--rename", metavar="PATTERN=NAME", action="append", help="replace this in the source's names"
    )
    parser.add_argument(
        "--by-value",
        action="store_true",
        help="pair the weights of two code bases by their values, not their names",
    )


def _add_verify(commands: Any) -> None:
    parser = _command(
        commands,
        "verify",
        "replay a run on the model that a script builds in one process, and judge each module by itself",
        "easy-debug verify logs/default train.py --devices 1",
        "torchrun --nproc-per-node 1 -m easy_debug verify --save faults logs/default train.py",
        status=True,
    )
    parser.usage = "%(prog)s [FLAG...] RUN [-m] SCRIPT [ARG...]"
    _filters(parser, ranks=False)
    parser.add_argument("--attempt", type=int, metavar="N", help=_ATTEMPT)
    parser.add_argument(
        "--dtype",
        choices=("float32", "float64", "same"),
        help="of the reference; by default float32, and float64 for a float32 job",
    )
    parser.add_argument(
        "--save", metavar="FOLDER", help="leave each faulty module's weights, inputs and outputs here"
    )
    _against_baseline(parser)
    _reporting(parser)
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module, as with python -m")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="RUN SCRIPT [ARG...]")


def _after_run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[str]:
    """Our flags may stand on both sides of the run, up to the script. Return those that are unknown."""
    arguments.run, rest = next(iter(arguments.script), None), arguments.script[1:]
    unknown = parser.parse_known_args(rest, arguments)[1]
    arguments.script = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not arguments.script:
        parser.error("verify needs a run, and then the script that builds its model")
    return unknown


def _add_compare(commands: Any) -> None:
    parser = _command(
        commands,
        "compare",
        "name the first difference between two files, two runs, or the ranks of a run",
        "easy-debug compare new.pt old.safetensors",
        "easy-debug compare logs/parallel logs/single",
        "easy-debug compare --across-ranks logs/default",
        status=True,
    )
    parser.add_argument("paths", nargs="*", metavar="PATH", help="the source, then the baseline: files or folders")
    parser.add_argument("--mode", choices=("file", "folder"), help="by default, told from the paths")
    parser.add_argument("--source", metavar="RUN")
    parser.add_argument("--baseline", metavar="RUN")
    parser.add_argument("--across-ranks", nargs="?", const="", metavar="RUN", help="compare the ranks of one run")
    parser.add_argument("--keys", nargs="+", metavar="KEY", help="of files: only these keys or dotted paths")
    parser.add_argument("--exact", action="store_true", help="allow no rounding")
    parser.add_argument("--rtol", type=float, help="judge each element by atol + rtol * |baseline|")
    parser.add_argument("--atol", type=float)
    _against_baseline(parser)
    parser.add_argument(
        "--noise", metavar="RUN", help="a third, correct run or file, which measures the rounding noise"
    )
    parser.add_argument(
        "--step-offset",
        type=int,
        metavar="N",
        help="the source's step 0 is the baseline's step N; by default, as counts, weights or batches show",
    )
    _judging(parser)


def _add_run(commands: Any) -> None:
    parser = _command(
        commands,
        "run",
        "record an unchanged script: its model, its optimizer and its collectives",
        "easy-debug run train.py --epochs 1",
        "torchrun --nproc-per-node 8 -m easy_debug run --level auto train.py",
    )
    parser.add_argument(
        "--level",
        choices=LEVEL_NAMES,
        help="auto is cheap enough to leave on; the default, tensor, keeps all whole",
    )
    parser.add_argument("--phases", metavar="P,P", help="such as output,grad; by default all")
    _filters(parser)
    parser.add_argument("--root", metavar="FOLDER", help="as EASY_DUMP_ROOT")
    parser.add_argument("--path", metavar="NAME", help="as EASY_DUMP_PATH")
    parser.add_argument("--run-id", metavar="NAME", help="as EASY_DUMP_RUN_ID")
    parser.add_argument("--on-nonfinite", choices=("record", "raise"), default="record")
    parser.add_argument("--ops", action="store_true", help="record each operator too")
    parser.add_argument(
        "--inside-compiled",
        action="store_true",
        help="record modules inside torch.compile too; this changes what is fused",
    )
    parser.add_argument(
        "--repeatable",
        action="store_true",
        help="change the job so that runs can be compared: no dropout, deterministic kernels, all generators seeded",
    )
    parser.add_argument("--no-collectives", action="store_true", help="do not log collectives")
    parser.add_argument("--no-check", action="store_true", help="do not print the verdict when the job ends")
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module, as with python -m")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG...]")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="easy-debug", description=easy_debug.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"easy-debug {easy_debug.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_run(commands)
    check = _command(
        commands,
        "check",
        "all that one run can show: the laws of a training step, replicas, a NaN's origin, hangs, damage",
        "easy-debug check logs/default",
        "easy-debug check logs/default --follow --strict",
        status=True,
    )
    check.add_argument("run", metavar="RUN")
    check.add_argument(
        "--follow", action="store_true", help="judge a live job's steps as they arrive, up to the first finding"
    )
    _judging(check)
    _add_verify(commands)
    _add_compare(commands)

    explain = _command(
        commands,
        "explain",
        "list the rules, or say what one means",
        "easy-debug explain",
        "easy-debug explain replica-mismatch",
    )
    explain.add_argument("code", nargs="?", metavar="CODE", help="as a finding shows it")

    view = _command(
        commands,
        "view",
        "show what files or a run hold",
        "easy-debug view 'checkpoints/*.pt' --max-depth 2",
        "easy-debug view logs/default --steps 10 --include weight",
    )
    view.add_argument("paths", nargs="+", metavar="PATH", help="files, globs, checkpoint folders or runs")
    view.add_argument("-o", "--output", metavar="OUT", help="write to this file")
    view.add_argument("--max-depth", type=int, metavar="N")
    _reading(view)

    ls = _command(
        commands, "ls", "list a run's ranks, hosts, steps, names and sizes", "easy-debug ls logs/default --follow"
    )
    ls.add_argument("run", metavar="RUN")
    ls.add_argument("--follow", action="store_true", help="print records as they arrive, until the job ends")
    ls.add_argument("--detailed", action="store_true", help="list every name")

    merge = _command(
        commands,
        "merge",
        "join the folders of several hosts into one run",
        "easy-debug merge node1:logs/default node2.tar s3://bucket/default -o merged",
    )
    merge.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="folders, tar or zip files, host:path, fsspec URLs"
    )
    merge.add_argument("-o", "--output", metavar="RUN", required=True)
    merge.add_argument("--run-id", metavar="NAME", help="join hosts that could not agree on an id")
    _filters(merge, names=False)

    # DeepSpeed's launcher and torch's older one put this before all else. It is meant for the script.
    from_launcher = argv[:1] if argv and re.fullmatch(r"--local[_-]rank=\d+", argv[0]) else []
    arguments, unknown = parser.parse_known_args(argv[len(from_launcher) :])
    arguments.from_launcher = from_launcher
    chosen = commands.choices[arguments.command]
    if arguments.command == "verify" and not unknown:
        unknown = _after_run(chosen, arguments)
    flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
    if flags or (unknown and not hasattr(arguments, "paths")):
        hint = suggestion(flags[0], chosen._option_string_actions) if flags else ""
        raise EasyDebugError(f"unknown argument {(flags or unknown)[0]}.{hint} See `{chosen.prog} --help`.")
    if unknown:  # Paths on both sides of a flag.
        arguments.paths += unknown
    return arguments
