"""A multiple-choice task by lm-evaluation-harness against `pykls serve`, and by our own scoring.

    python -m tools.studies.harness ITEMS.jsonl --lm-eval PROGRAM --tokenizer REPO --model MODEL

PROGRAM is `lm_eval` in an environment of its own, with lm-eval[api] and transformers. Each item has
a `context`, its `choices`, and the index `gold`.
"""

import argparse
import json
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import pykls
from pykls._text import read_text
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.gguf.shards import open_model
from tools.bench.serving import server
from tools.dev import manifest
from tools.studies.kalman.tasks import ChoiceItem, likelihoods


def by_harness(options: argparse.Namespace, lines: list[str], folder: Path) -> list[list[float]]:
    (folder / "items.jsonl").write_text("\n".join(lines), encoding="utf-8")
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "ours.yaml").write_text(json.dumps(task), encoding="utf-8")
    flags = ["-t", options.threads, *(["--exact"] if options.exact else [])]
    with server("pykls", "serve", pykls.resolve(options.model), *flags) as client:
        model = f"base_url={client.base_url}completions,model={options.tokenizer},timeout=3600"
        command = [options.lm_eval, "--model", "local-completions", "--model_args", model]
        command += ["--tasks", "ours", "--include_path", folder, "--batch_size", "16"]
        subprocess.run([*command, "--log_samples", "--output_path", folder / "out"], check=True)
    (samples,) = folder.glob("out/**/samples_*.jsonl")
    rows = sorted(
        map(json.loads, read_text(samples).strip().split("\n")), key=lambda row: row["doc_id"]
    )
    return [[float(each[0]) for each in row["filtered_resps"]] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("items", type=Path)
    parser.add_argument("--lm-eval", required=True)
    parser.add_argument("--model", default=manifest.model("smollm2"))
    parser.add_argument("--tokenizer", default=manifest.model("smollm2").partition(":")[0])
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--exact", action="store_true")
    options = parser.parse_args()
    lines = read_text(options.items).strip().split("\n")[: options.limit]
    items = [
        ChoiceItem(each["context"], each["choices"], each["gold"])
        for each in map(json.loads, lines)
    ]
    with tempfile.TemporaryDirectory() as folder:
        theirs = by_harness(options, lines, Path(folder))
    machine = RuntimeOptions(options.threads, exact=options.exact)
    with closing(Runner(open_model(pykls.resolve(options.model)), machine)) as runner:
        ours = [found[:, 0].tolist() for found in likelihoods(runner, items, {"raw": None})]

    picks = []
    for name, scores in (("the harness", theirs), ("our own", ours)):
        pairs = list(zip(scores, items, strict=True))
        plain = [np.argmax(each) for each, _ in pairs]
        normed = [np.argmax(np.divide(each, list(map(len, item.choices)))) for each, item in pairs]
        picks.append(np.array([plain, normed]))
        acc, acc_norm = (picks[-1] == [item.gold for item in items]).mean(axis=1)
        print(f"{name}: acc {acc:.3f}, acc_norm {acc_norm:.3f}")
    gaps = np.abs(np.concatenate(theirs) - np.concatenate(ours))
    print(f"the same choice in {(picks[0] == picks[1]).sum(axis=1).tolist()} of {len(items)} items")
    print(f"log-likelihoods differ by {gaps.mean():.2g} on average, and {gaps.max():.2g} at most")


if __name__ == "__main__":
    main()
