"""`pykls convert`"""

import json
from dataclasses import asdict
from pathlib import Path

import click

from pykls._native.cpu import usable_cores
from pykls.backend.llama_quantize import TYPES, checked_type
from pykls.cli import options
from pykls.cli.costs import cost_notes, quantize_advice
from pykls.cli.terminal.printing import note, printable
from pykls.convert.conversion import convert as convert_folder
from pykls.convert.fetching import checkpoint_folder
from pykls.convert.resolve import repository_name
from pykls.gguf.atomic import check_not_in_use
from pykls.gguf.rewrite import check_replaceable
from pykls.gguf.shards import open_model
from pykls.quantize.pow2.plan import make_plan
from pykls.quantize.pow2.report import CostReport, make_report
from pykls.quantize.pow2.writing import write


@click.command(epilog=f"Types: {', '.join(TYPES)}.")
@click.argument("source")
@click.option("-o", "--output", required=True, type=Path, metavar="FILE", help="The GGUF to write.")
@click.option(
    "--type", "type_name", help="The weights' type.  [default: F16, or with --pow2, Q8_0]"
)
@click.option("--pow2", is_flag=True, help="Choose scales that are powers of two.")
@options.promote
@options.as_json
def convert(
    source: str, output: Path, type_name: str | None, pow2: bool, promote: bool, as_json: bool
) -> None:
    """Turn safetensors into a GGUF.

    SOURCE is a folder, or a hub repository as org/repo, of the llama, mistral, granite, qwen2,
    qwen3, qwen3_moe, smollm3, gemma3, phi3 or gpt2 architecture. Of a multimodal Gemma 3, only
    the language model is converted.
    """
    if promote and not pow2:
        raise click.UsageError("--promote needs --pow2.")
    default = "Q8_0" if pow2 else "F16"
    type_name = checked_type(default if type_name is None else type_name, pow2)
    check_replaceable(output)
    check_not_in_use([output])
    folder = checkpoint_folder(source)
    named = Path(repository_name(source) or source).resolve()
    name = (named.parent if named.is_file() else named).name

    def with_pow2(stock: Path, unquantized: Path, target: Path) -> CostReport:
        plan = make_plan(open_model(stock), open_model(unquantized), promote=promote)
        return make_report(plan, write(plan, target, usable_cores())[1])

    requantize = with_pow2 if pow2 else None
    report = convert_folder(folder, output, type_name, name, repository_name(source), requantize)
    size = output.stat().st_size
    promoted = ", promoted" if report and report.promoted_tensors else ""
    if as_json:
        costs = asdict(report) if report else {}
        print(json.dumps({"path": str(output), "type": type_name, "bytes": size, **costs}))
    else:
        print(printable(f"{output}: {type_name}{promoted}, {size / 1e6:,.1f} MB"))
    for line in cost_notes(report) if report else ():
        note(line, dim=False)
    if report and not as_json:
        original = repository_name(source) or str(folder)
        for line in quantize_advice(report, None if promoted else type_name, original, output):
            note(line, dim=False)
