"""Checks that the gate never lets a harmful table through, for many files and both methods.

    python -m tools.studies.gate QUANTIZED.gguf... --reference F16.gguf --text wiki.test.raw
        --calibration-text wikipedia.txt

Each table is measured on held-out text whether or not the gate switched it on.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

from pykls._text import read_text
from pykls.backend.devices import arithmetic_of
from pykls.backend.log import quiet_log
from pykls.calibration.calibrate import CalibrationPlan, calibrate
from pykls.calibration.gate import worth_storing
from pykls.evaluation.documents import split_documents
from pykls.evaluation.markdown import describe_change
from pykls.evaluation.runner import RuntimeOptions
from pykls.evaluation.summary import change
from pykls.gguf.shards import open_model
from pykls.sampling.filter import Filter
from pykls.sampling.filter_choice import nearest_table
from pykls.sampling.filter_settings import settings_for
from tools.studies.filter import add_text_options, mean_kl, prepare_texts, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser)
    parser.add_argument("--calibration-text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=CalibrationPlan.tokens)
    options = parser.parse_args()

    models = [open_model(path) for path in options.models]
    documents = split_documents(options.calibration_text, read_text(options.calibration_text))
    plan = CalibrationPlan(
        ["paired", "moments"], options.tokens, machine=RuntimeOptions(options.threads)
    )
    harmed, in_use = 0, arithmetic_of(may_use_gpu=False)
    with quiet_log(), ExitStack() as stack:
        texts = prepare_texts(options, stack)
        fitted = calibrate(models, open_model(options.reference), documents, plan)
        for model, by_method in zip(models, fitted, strict=True):
            tables = [nearest_table(worth_storing(each), in_use) for each in by_method]
            filters = [Filter(settings_for(table.gain, model)) for table in tables]
            for name, (plain, *filtered) in run(
                model.path, filters, texts, options.threads
            ).items():
                print(f"{model.path.name} on {name}: KL {mean_kl(plain):.4f}")
                for table, scores in zip(tables, filtered, strict=True):
                    found = change(plain, scores)
                    is_worse = mean_kl(scores) > mean_kl(plain) or found.perplexity.value > 0
                    harmed += table.helps(in_use) and is_worse
                    state = "on" if table.helps(in_use) else "off"
                    print(f"  {table.gain.METHOD}, {state}: {describe_change(found)}", flush=True)
    print(f"tables that are on, and worse than no filter: {harmed}")


if __name__ == "__main__":
    main()
