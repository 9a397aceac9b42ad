"""The command line of tools/gpu-check."""

import argparse
import json
from pathlib import Path

from benchmarks.gpu_check.build import DEVICES
from benchmarks.gpu_check.rows import ROWS, SIDES
from benchmarks.gpu_check.shapes import FULL_SIZE, SHAPES, SMALL
from benchmarks.gpu_check.workspace import ROOT

STAGES = ["gather", "build", "pack", "tests", "models", "compare"]


def parse_options(arguments):
    parser = argparse.ArgumentParser(
        prog="tools/gpu-check",
        description="Test Shardwright on this machine's GPU, and compare it with llama.cpp. See docs/gpu-check.md.",
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}. Default: all but pack")
    add("--device", choices=DEVICES, help="default: the back end that is built, or else the one for this card")
    add("--small", action="store_true", help="tiny models and short prompts, to try the check itself on a CPU")
    add("--gathered", type=_path, default=ROOT / "build/gpu-check/gathered", metavar="FOLDER", help="what gather fills")
    add("--work", type=_path, default=ROOT / "build/gpu-check", metavar="FOLDER", help="for binaries and models")
    add("--report", type=_path, metavar="PREFIX", help="writes PREFIX.md, .json and .log. Default: report, in --work")
    add("--inner", action="store_true", help=argparse.SUPPRESS)  # this process is in the environment of the stages

    add = parser.add_argument_group("gather").add_argument
    add("--python-version", metavar="3.N", help="of the machine that will run the check. Default: this one's")
    add("--installed", type=_file, metavar="FILE", help="packages that it has, one on each line, to be left out")
    add("--with-torch", action="store_true", help="add torch and transformers for the tests: gigabytes")

    add = parser.add_argument_group("build and pack").add_argument
    add("--binaries", type=_path, metavar="FOLDER", help="take ggml and llama.cpp's servers from here")

    add = parser.add_argument_group("tests").add_argument
    add("--tests", action="append", metavar="PATH", help="run these instead. May be repeated")
    add("--tests-timeout", type=_positive, default=540, metavar="SECONDS", help="for all of them. Default: 540")

    add = parser.add_argument_group("models and compare").add_argument
    add("--models", type=_some_of(SHAPES), help=f"of {','.join(SHAPES)}. Default: {','.join(FULL_SIZE)}")
    add("--rows", type=_some_of(ROWS), default=ROWS, help=f"of {','.join(ROWS)}")
    add("--sides", type=_some_of(SIDES), default=list(SIDES), help=f"of {','.join(SIDES)}")
    add("--rounds", type=_positive, default=3, help="default: 3")
    add("--prompt-tokens", type=_positive, metavar="N", help="of the row prompt. Default: 4096")
    add("--depth", type=_positive, metavar="N", help="the tokens before those of the row deep. Default: 32000")
    add("--timeout", type=_positive, default=300, metavar="SECONDS", help="for each start and round. Default: 300")
    add("--at-once", type=_positive, metavar="N", help="how many sides may be loaded together. Default: all that fit")
    add("--spec", type=_json_object, default={}, metavar="JSON", help="more of our manifest's spec")
    add("--llama-flags", default="", metavar="FLAGS", help="more for llama-server, as in --llama-flags='-ub 2048'")

    options = parser.parse_intermixed_args(arguments)
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; the stages are {', '.join(STAGES)}")
    options.report = options.report or options.work / "report"
    options.models = options.models or (SMALL if options.small else FULL_SIZE)
    options.prompt_tokens = options.prompt_tokens or (512 if options.small else 4096)
    options.depth = options.depth or (2000 if options.small else 32_000)
    return options


def _path(text):
    return Path(text).absolute()


def _file(text):
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {text}")
    return _path(text)


def _positive(text):
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _json_object(text):
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError("""it must be a JSON object, such as '{"speculation": false}'""") from None


def _some_of(known):
    def parse(text):
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"there is no {unknown[0]!r}; choose among {','.join(known)}")
        return list(dict.fromkeys(text.split(",")))

    return parse
