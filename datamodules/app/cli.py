"""The `datamodules` command."""

import argparse
import json
import sys
import time
from collections.abc import Callable

from lightning.pytorch import seed_everything

from datamodules import tools
from datamodules.app import train
from datamodules.app.config import compose, instantiate, short_errors
from datamodules.cache import folder as cache_folder
from datamodules.errors import OptionError
from datamodules.modules.base import DataModule
from datamodules.options import cache_limit
from datamodules.sources import index_folder
from datamodules.sources.listing import existing_folder
from datamodules.system.files import absolute, replacing

Arguments = argparse.Namespace


def main() -> None:
    if sys.argv[1:2] == ["train"]:
        train.main(command=["train"])
        return
    parser = _parser()
    arguments, overrides = parser.parse_known_args()
    if strays := [
        each for each in overrides if each.startswith("-") or "=" not in each or arguments.run in (_cache, _demo)
    ]:
        parser.error(f"unrecognized arguments: {' '.join(strays)}")
    arguments.overrides = overrides
    with short_errors():
        arguments.run(arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("datamodules", description="Train on image data, and look at it first.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="Fit, test or predict, as train.py does.")

    def command(run: Callable[[Arguments], None], takes_data: bool = True) -> argparse.ArgumentParser:
        name, text = run.__name__.lstrip("_"), run.__doc__
        hint = f"Takes the overrides of training: datamodules {name} data=image_folder data.root=photos"
        made = commands.add_parser(name, help=text, description=text, epilog=hint if takes_data else None)
        made.set_defaults(run=run)
        if takes_data:
            made.add_argument("--config-dir", help="a folder of your own configs")
        return made

    splits = "train, val, test, predict, or a named set such as val/shifted (default: %(default)s)"
    preview = command(_preview)
    preview.add_argument("-o", "--output", default="preview.png", help="default: %(default)s")
    preview.add_argument("--split", default="train", help=splits)
    preview.add_argument("--count", type=int, default=16, help="samples to show (default: %(default)s)")
    check = command(_check)
    check.add_argument("-o", "--output", default="check.html", help="the HTML report (default: %(default)s)")
    check.add_argument("--json", action="store_true", help="print the findings as JSON instead of a summary")
    split = command(_split)
    split.add_argument("-o", "--output", required=True, help="a new folder")
    split.add_argument("--as", dest="method", choices=("copy", "symlink", "hardlink", "manifest"), default="copy")
    pack = command(_pack)
    pack.add_argument("-o", "--output", required=True, help="a new folder")
    pack.add_argument("--shard-size", type=cache_limit, default="500MB", help="default: %(default)s")
    bench = command(_bench)
    bench.add_argument("--split", default="train", help=splits)
    bench.add_argument("--seconds", type=float, default=5.0, help="for each of two timings (default: %(default)s)")
    cache = command(_cache, takes_data=False)
    cache.add_argument("folder", nargs="?", help="a cache_dir; without one, the indexes of tars and large manifests")
    cache.add_argument("--clear", action="store_true", help="delete what is listed, unless a job is using it")
    demo = command(_demo, takes_data=False)
    demo.add_argument("folder", nargs="?", default="demo", help="default: %(default)s")
    return parser


def _data(arguments: Arguments) -> DataModule:
    config = compose(arguments.overrides, arguments.config_dir)
    seed_everything(config.seed, verbose=False)
    module: DataModule = instantiate(config.data)
    return module


def _preview(arguments: Arguments) -> None:
    """Draw a batch as the model gets it, with its labels, captions and masks."""
    image = _data(arguments).preview(arguments.split, arguments.count)
    with replacing(absolute(arguments.output)) as partial:
        image.save(partial, "PNG")
    print(f"Wrote {arguments.output}")


def _check(arguments: Arguments) -> None:
    """Read everything: broken files and leaks (exit code 1), duplicates, and statistics."""
    report = tools.check(_data(arguments))
    with replacing(absolute(arguments.output)) as partial:
        partial.write_text(tools.to_html(report), "utf-8", errors="replace")
    print(json.dumps(report.to_json(), indent=1) if arguments.json else f"{report}\nReport: {arguments.output}")
    if not report.ok:
        sys.exit(1)


def _split(arguments: Arguments) -> None:
    """Write the split as train/val/test class folders, of copies or links, or as manifests."""
    counts = tools.export_split(_data(arguments), arguments.output, arguments.method)
    print(f"Wrote {', '.join(f'{count:,} to {split}' for split, count in counts.items())} in {arguments.output}")


def _pack(arguments: Arguments) -> None:
    """Write the data as WebDataset shards."""
    if not arguments.shard_size:
        raise OptionError('--shard-size takes a size, such as "500MB".')
    shards = tools.pack(_data(arguments), arguments.output, arguments.shard_size)
    print(f"Wrote shards to {arguments.output}: {', '.join(f'{split} {len(each)}' for split, each in shards.items())}")


def _bench(arguments: Arguments) -> None:
    """Measure the loader on your data and machine: its rate, its path and its slowest stage."""
    print(tools.bench(_data(arguments), arguments.split, arguments.seconds))


def _demo(arguments: Arguments) -> None:
    """Draw the small data sets that the manual's examples use."""
    print(f"The demo data is in {tools.draw_demo(arguments.folder)}")


def _cache(arguments: Arguments) -> None:
    """List or clear what is kept on disk between runs."""
    verb = "deleted" if arguments.clear else "holds"
    if arguments.folder is None:
        size = index_folder.size()
        if arguments.clear and not index_folder.clear():
            verb = "a job is using it, so kept"
        print(f"{index_folder.folder()}: {verb} {size / 1e6:,.1f} MB of indexes")
        return
    folder = existing_folder(arguments.folder)
    entries = cache_folder.clear(folder) if arguments.clear else cache_folder.entries(folder)
    for entry in entries:
        used = time.strftime("%F %R", time.localtime(entry.last_used))
        print(f"{entry.size / 1e6:>10,.1f} MB  {used}  {entry.contents}")
    print(f"{folder}: {verb} {sum(entry.size for entry in entries) / 1e6:,.1f} MB of pixels")
    if arguments.clear and (kept := cache_folder.entries(folder)):
        print(f"Jobs are using the other {sum(entry.size for entry in kept) / 1e6:,.1f} MB, so those are kept.")
