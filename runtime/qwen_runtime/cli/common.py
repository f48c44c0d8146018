"""What every command shares: help by topic, one-line errors, safe output, and the flags that load a model."""

import functools
import io
import logging
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from qwen_runtime import __version__
from qwen_runtime.cli.exporting import export_once
from qwen_runtime.errors import QwenOnnxError
from qwen_runtime.format.contract import CACHE_TYPES
from qwen_runtime.hub.find import find_model
from qwen_runtime.hub.ids import Given
from qwen_runtime.runners.choose import DEVICES, KERNELS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)  # completes file names; whoever opens the file reports on it
MODEL = click.Path(readable=False)  # stays as typed, since ./a/b is a path and a/b may be a hub id
_OTHER = "Other"


class _Option(click.Option):
    def __init__(self, *arguments: Any, topic: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.topic = topic


def topic(title: str) -> Callable[..., Decorator]:
    """click.option, for options that --help lists under this title."""
    return lambda *names, **settings: click.option(*names, cls=_Option, topic=title, **settings)


class Command(click.Command):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.context_settings["help_option_names"] = ["-h", "--help"]
        click.version_option(__version__, message="%(prog)s %(version)s")(self)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        topics = defaultdict(list)
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                topics[parameter.topic if isinstance(parameter, _Option) else _OTHER].append(record)
        for title, records in topics.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """The last use of a flag wins, since scripts override their defaults so, but never in silence."""
        _, _, used = self.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, args)
        counts = Counter(parameter for parameter in used if _keeps_one_value(parameter))
        repeated = ["/".join(flag.opts + flag.secondary_opts) for flag, count in counts.items() if count > 1]
        if repeated and not ctx.resilient_parsing:
            print(f"{self.name}: {', '.join(repeated)}: given more than once; only the last counts", file=sys.stderr)
        return rest

    def invoke(self, ctx: click.Context) -> int:
        """Turn every failure that a user can cause into one line and an exit status."""
        try:
            status: int | None = super().invoke(ctx)
            sys.stdout.flush()
            return status or 0
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
            return 141
        except KeyboardInterrupt:
            print(file=sys.stderr)
            return 130
        except MemoryError:
            self._report("out of memory")
        except OSError as error:
            self._report(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except QwenOnnxError as error:
            self._report(str(error))
        return 1

    def run(self, argv: Sequence[str] | None = None) -> int:
        """The entry point: returns the exit status."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Windows gives files and pipes an old code page, which has few of the world's letters.
            is_old = sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ
            sys.stdout.reconfigure(encoding="utf-8" if is_old else None, errors="replace")
        logging.basicConfig(format=f"{self.name}: %(message)s")
        try:
            status: int = self.main(argv, self.name, standalone_mode=False, windows_expand_args=False)
        except click.UsageError as error:
            self._report(f"{error.format_message()} (see --help)")
            return 2
        return status

    def _report(self, message: str) -> None:
        print(f"{self.name}: error: {' '.join(message.split())}", file=sys.stderr)


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError as error:
        raise click.BadParameter(f"{text!r:.60} is not a list of whole numbers") from error


model_option = topic("Model")
_LOADING_OPTIONS = [
    model_option("--device", type=click.Choice(DEVICES), help="default: cpu, unless it was exported for cuda"),
    model_option("--threads", type=int, metavar="N", help="default: the cores that this process may use"),
    model_option("--cuda-graph/--no-cuda-graph", default=True, help="capture decoding steps on a GPU; default: on"),
    model_option(
        "--kernels",
        type=click.Choice(KERNELS),
        default="auto",
        help="default: auto, which is native where they can run",
    ),
    model_option(
        "--cache-type", type=click.Choice(CACHE_TYPES), help="on native kernels; default: the export's, mostly fp16"
    ),
    model_option("--cache-bytes", type=int, metavar="N", help="the most memory that the cache may take"),
]
_SERVING_OPTIONS = [
    model_option("--draft", type=MODEL, metavar="MODEL", help="a smaller one with the same tokenizer, to guess ahead"),
    model_option(
        "--adapter",
        "adapters",
        multiple=True,
        metavar="NAME=FILE",
        callback=lambda _, __, given: _named_files(given),
        help="from export-onnx --for; may be repeated",
    ),
    model_option("--cache-dir", type=PATH, metavar="DIR", help="keep the cache here too; it holds what users typed"),
    model_option("--cache-dir-bytes", type=int, metavar="N", help="the most that it may hold; default: 10 GiB"),
    model_option("--image-tokens", type=int, metavar="N", help="scale an image down to about this many; default: 1024"),
]


def fetch_model(given: Given) -> Path:
    """The export that a path or a hub id names. It is downloaded or made, if need be."""
    return find_model(given, export_once).path


def loads_model(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the function the path of its `model`."""

    @functools.wraps(function)
    def with_path(model: str, **flags: Any) -> Any:
        return function(model=fetch_model(model), **flags)

    return click.argument("model", type=MODEL)(loading_options(with_path))


def loading_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under the names of Model's arguments."""
    for option in reversed(_LOADING_OPTIONS):
        function = option(function)
    return function


def serving_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """The loading options, and those of a model that answers requests."""
    for option in reversed(_SERVING_OPTIONS):
        function = option(function)
    return loading_options(function)


def _named_files(given: Sequence[str]) -> dict[str, Path]:
    """A file with no name goes by its own."""
    files: dict[str, Path] = {}
    for each in given:
        name, file = each.split("=", 1) if "=" in each else (Path(each).stem, each)
        if not name or not file or files.setdefault(name, Path(file)) != Path(file):
            raise click.BadParameter(f"{each!r:.60} must be NAME=FILE, with a name of its own")
    return files


def refuse_together(given: dict[str, object]) -> None:
    """Takes flags and their values, with None for those that are absent."""
    if len(flags := [flag for flag, value in given.items() if value is not None]) > 1:
        raise click.UsageError(f"{flags[0]} cannot go with {flags[1]}")


def _keeps_one_value(parameter: click.Parameter) -> bool:
    """Repeating a switch that has no opposite loses nothing."""
    if not isinstance(parameter, click.Option) or parameter.multiple or parameter.count:
        return False
    return not parameter.is_flag or bool(parameter.secondary_opts)
