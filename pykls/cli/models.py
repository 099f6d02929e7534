"""`pykls models`"""

import json
import time

import click

from pykls.cli import options
from pykls.cli.terminal.printing import note, printable
from pykls.hub.inventory import CacheItem, cache_items, foreign_items


class _Models(click.Group):
    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in ("list", "ls"):
            raise click.UsageError("`pykls models` alone prints the list.")
        return super().get_command(ctx, name)


@click.group(cls=_Models, invoke_without_command=True, subcommand_metavar="[rm NAME...]")
@options.as_json
@click.pass_context
def models(context: click.Context, as_json: bool) -> None:
    """List the models on this machine, or remove those of pykls.

    The list includes those of ollama, LM Studio and llama.cpp, which pykls never removes.
    """
    if context.invoked_subcommand and as_json:
        raise click.UsageError("--json goes only with the list.")
    if context.invoked_subcommand:
        return
    items = _all_items()
    if as_json:
        print(json.dumps([_record(item) for item in items]))
    elif items:
        _print_table(items)
    else:
        note("pykls has not downloaded or converted anything yet.", dim=False)


@models.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option(
    "--shared", is_flag=True, help="Also remove what another program may have downloaded."
)
def rm(names: tuple[str, ...], shared: bool) -> None:
    """Remove models, by the names that `pykls models` shows.

    A name without its tag, such as org/repo or quantize, stands for all that begin with it.
    """
    from pykls.hub.removal import remove_item  # the hub's client is slow to import

    items = _all_items()
    for name in names:  # before anything goes
        named = [item for item in items if item.is_named(name)]
        if not named:
            raise ValueError(f"there is nothing named {name}; `pykls models` lists the names")
        if all(obstacles := [_obstacle(item, shared) for item in named]):
            raise ValueError(f"{named[0].name} {obstacles[0]}")
    for item in items:
        if not any(map(item.is_named, names)):
            continue
        if obstacle := _obstacle(item, shared):
            note(f"Kept {item.name} ({_size(item.size_bytes)}), which {obstacle}.", dim=False)
            continue
        size = remove_item(item)
        rest = "; other files in the hub's cache use the rest" if size < item.size_bytes else ""
        print(printable(f"Removed {item.name} ({_size(size)}{rest})."))


def _all_items() -> list[CacheItem]:
    own = cache_items()
    return own + foreign_items(own)


def _obstacle(item: CacheItem, shared: bool) -> str | None:
    if item.is_foreign:
        owner = "another program" if item.kind == "hub cache" else item.kind
        return f"belongs to {owner}, so remove it there"
    if item.kind == "in use" and item.name.startswith("scratch:"):
        return f"may be in use; if no pykls is running, delete {item.paths[0]}"
    if item.kind == "in use":
        return "is in use by a running `pykls quantize`"
    if item.kind == "shared" and not shared:
        return "may be another program's download; --shared removes it all the same"
    return None


def _record(item: CacheItem) -> dict[str, object]:
    facts = {"name": item.name, "kind": item.kind, "bytes": item.size_bytes}
    return facts | {"modified": int(item.modified), "paths": [str(each) for each in item.paths]}


def _print_table(items: list[CacheItem]) -> None:
    rows = [("NAME", "SIZE", "KIND", "MODIFIED")]
    for item in items:
        day = time.strftime("%Y-%m-%d", time.localtime(item.modified))
        rows.append(
            (" ".join(printable(item.name).split()), _size(item.size_bytes), item.kind, day)
        )
    width = max(len(row[0]) for row in rows)
    for name, size, kind, day in rows:
        print(f"{name:{width}}  {size:>7}  {kind:10}  {day}", flush=True)
    own = [item.size_bytes for item in items if not item.is_foreign]
    if own:
        extent = "in all" if len(own) == len(items) else "without other programs' models"
        note(f"{_size(sum(own))} {extent}. `pykls models rm NAME` removes one.")
    if len(own) < len(items):
        note("pykls runs other programs' models where they lie, and never removes them.")
    if any(item.kind == "shared" for item in items):
        note("A shared model lies in the hub's cache, where another program may have put it.")


def _size(count: int) -> str:
    if count >= 999_500_000:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 999_500 else f"{-(-count // 1000)} kB"
