"""`pykls convert`"""

import json
from pathlib import Path

import click

from pykls.cli import options
from pykls.cli.printing import printable
from pykls.files.atomic import check_output
from pykls.files.convert import convert as convert_folder
from pykls.files.convert.quantize import TYPES, checked_type
from pykls.files.resolve import checkpoint_folder, repository_name


@click.command(epilog=f"Types: {', '.join(TYPES)}.")
@click.argument("source")
@click.option("-o", "--output", required=True, type=Path, metavar="FILE", help="The GGUF to write.")
@click.option("--type", "type_name", default="F16", show_default=True, help="The weights' type.")
@options.as_json
def convert(source: str, output: Path, type_name: str, as_json: bool) -> None:
    """Turn safetensors into a GGUF.

    SOURCE is a folder, or a hub repository as org/repo, of the llama or gpt2 architecture.
    """
    type_name = checked_type(type_name)
    check_output(output)
    folder = checkpoint_folder(source)
    named = Path(source).resolve()
    name = (named.parent if named.is_file() else named).name
    convert_folder(folder, output, type_name, name, repository_name(source))
    size = output.stat().st_size
    if as_json:
        print(json.dumps({"path": str(output), "type": type_name, "bytes": size}))
    else:
        print(printable(f"{output}: {type_name}, {size / 1e6:,.1f} MB"))
