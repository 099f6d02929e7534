"""Sets a file from `pykls quantize` beside llama-quantize's, given the same text.

    python -m tools.studies.quantize F16.gguf DATA --work FOLDER --type Q4_0 [--tokens N] [--pow2]
        [--sized] [--own-text] [--llama-imatrix] [--llama-perplexity] [--chunks N]
        [--korean-answers N] [--others TYPE...] [--speed]

DATA holds text/wikipedia_calib.txt, text/c4_web.txt and answers/arena_hard_gpt4.jsonl to fit on,
and text/wiki.test.raw, answers/arena_hard_o3_mini.jsonl and answers/ko_arena_hard_gemma3.jsonl to
test on. llama.cpp's programs must be on the PATH. The peer gets the importance matrix that
`pykls quantize` saved, or with --llama-imatrix one that llama-imatrix makes from the same tokens.
With --sized, ours gets the size of the peer's file in place of its type.
--others scores more of llama-quantize's types on WikiText-2, and --speed times decoding.
Intervals are 95%, and those of the ratios are paired. What FOLDER holds is not done again.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import llama_cpp
import numpy as np

from pykls._native.cpu import usable_cores
from pykls._text import read_text
from pykls.backend.log import quiet_log
from pykls.evaluation.documents import Document, split_documents
from pykls.evaluation.intervals import Bootstrap
from pykls.evaluation.markdown import interval
from pykls.evaluation.recording import Recording
from pykls.evaluation.reference import record
from pykls.evaluation.runner import Runner, RuntimeOptions, Window
from pykls.evaluation.scores import Values, score
from pykls.evaluation.windows import document_windows, stream_windows
from pykls.gguf.atomic import atomic_output
from pykls.gguf.shards import open_model
from pykls.quantize.check import kl_of
from pykls.quantize.mixes import Mixes
from pykls.quantize.quantizer import Recipe
from pykls.quantize.text import WINDOW_TOKENS, gather
from tools.bench.exact import seconds
from tools.bench.paired import speed_ratio

_DOCUMENTS_EACH = 150
_REPLY_TOKENS = 320
_LONGEST_PROMPT = 300  # in characters, so that most of a window is the reply
_COMPARED_CHUNKS = 4
_WIKI = "WikiText-2"
_TIMED_ROUNDS, _TIMED_TOKENS = 5, 32


def chats(path: Path) -> list[Document]:
    records = map(json.loads, path.read_bytes().splitlines())
    return [Document(each["answer"], (("user", each["prompt"]),)) for each in records]


def fitted_documents(data: Path) -> list[Document]:
    """Encyclopedia, web and chat, in equal numbers."""
    choose, documents = random.Random(0).sample, []
    for path in (data / "text/wikipedia_calib.txt", data / "text/c4_web.txt"):
        documents += choose(split_documents(path, read_text(path)), _DOCUMENTS_EACH)
    return documents + chats(data / "answers/arena_hard_gpt4.jsonl")[:_DOCUMENTS_EACH]


def as_record(document: Document) -> dict[str, object]:
    messages = [*document.prompt, ("assistant", document.text)]
    if not document.prompt:
        return {"text": document.text}
    return {"messages": [{"role": role, "content": content} for role, content in messages]}


def test_texts(runner: Runner, data: Path, chunks: int, korean: int) -> dict[str, list[Window]]:
    wiki = stream_windows(runner.vocab, read_text(data / "text/wiki.test.raw"), WINDOW_TOKENS, 512)
    texts = {_WIKI: wiki[:: len(wiki) // chunks][:chunks]}
    fitted = {document.prompt for document in fitted_documents(data)}
    for name, file, count in (
        ("chat replies", "arena_hard_o3_mini", chunks),
        ("Korean", "ko_arena_hard_gemma3", korean or chunks // 2),
    ):
        unseen = (
            each for each in chats(data / f"answers/{file}.jsonl") if each.prompt not in fitted
        )
        short = [each for each in unseen if len(each.prompt[0][1].encode()) <= _LONGEST_PROMPT]
        texts[name] = [
            replace(next(document_windows(runner, each, 0, _REPLY_TOKENS, 1)), document=number)
            for number, each in enumerate(short[:count])
        ]
    return texts


def run(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise SystemExit(f"{command[0]} failed: {result.stderr[-500:]}")
    return result.stdout + result.stderr


def peer_size(options: argparse.Namespace) -> int:
    """That of the peer's tensors and the source's header, with room for a few more keys."""
    mixes = Mixes(open_model(options.reference), {}, options.work / "planned")
    return mixes.size(mixes.planned(options.type)) + mixes.overhead


def make_ours(options: argparse.Namespace, output: Path, text: Path) -> dict[str, float]:
    """What it cost."""
    costs = output.with_suffix(".json")
    if not costs.exists():
        command = [sys.executable, "-m", "pykls", "quantize", options.reference, "-o", output]
        command += ["--size", peer_size(options)] if options.sized else ["--type", options.type]
        command += ["--save-imatrix", output.with_suffix(".imatrix")]
        command += ["--tokens", options.tokens] * bool(options.tokens) + ["--pow2"] * options.pow2
        command += ["--json"] + ["--text", text] * (not options.own_text)
        start = time.monotonic()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as process:
            assert process.stdout
            said = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit("pykls quantize stopped; run this again to go on")
        printed = json.loads(said)
        printed["minutes"] = (time.monotonic() - start) / 60
        printed["cpu_minutes"] = (usage.ru_utime + usage.ru_stime) / 60
        costs.write_text(json.dumps(printed | {"gigabytes": usage.ru_maxrss * 1024 / 1e9}))
    found: dict[str, float] = json.loads(costs.read_bytes())
    return found


def make_peer(
    options: argparse.Namespace, kind: str, runner: Runner, ours: Path, text: Path, tokens: int
) -> Path:
    origin = "llama-imatrix" if options.llama_imatrix else "own" if options.own_text else "saved"
    peer: Path = options.work / f"{options.reference.stem}-{kind}-{tokens}-peer-{origin}.gguf"
    if peer.exists():
        return peer
    with atomic_output(peer) as pending:
        imatrix = ours.with_suffix(".imatrix")
        if options.llama_imatrix:
            documents = split_documents(text, read_text(text))
            seen = gather(runner, documents, tokens, Recipe.judged_tokens, WINDOW_TOKENS)
            spelled = runner.vocab.detokenize(np.concatenate(seen.tune + seen.fit), special=True)
            (plain := pending.with_name("text")).write_text(
                spelled.decode(errors="replace"), "utf-8"
            )
            imatrix = pending.with_name("imatrix.gguf")
            flags = ("-c", WINDOW_TOKENS, "--parse-special", "--no-ppl", "--no-escape")
            run("llama-imatrix", "-m", options.reference, "-f", plain, "-o", imatrix, *flags)
        run("llama-quantize", "--imatrix", imatrix, options.reference, pending, kind)
    return peer


def measure(path: Path, name: str, windows: list[Window], logits: Path, work: Path) -> Values:
    """Each token's document, surprise and KL."""
    kept = work / f"{path.stem}-{name}-{len(windows)}.npy"
    if not kept.exists():
        with (
            closing(Runner(open_model(path), RuntimeOptions())) as runner,
            logits.open("rb") as file,
        ):
            (scores,) = score(runner, windows, [], Recording(file, runner.n_vocab))
        np.save(kept, [scores.documents, scores.surprise, kl_of(scores)])
    values: Values = np.load(kept)
    return values


def compare_perplexity(path: Path, wiki: Path) -> str:
    flags = ("-c", WINDOW_TOKENS, "-b", WINDOW_TOKENS, "--chunks", _COMPARED_CHUNKS)
    theirs = re.findall(r"PPL = ([\d.]+)", run("llama-perplexity", "-m", path, "-f", wiki, *flags))
    with closing(Runner(open_model(path), RuntimeOptions())) as runner:
        windows = stream_windows(runner.vocab, read_text(wiki), WINDOW_TOKENS, _COMPARED_CHUNKS)
        ours = np.exp(score(runner, windows, [], None)[0].surprise.mean())
    return (
        f"Perplexity on {_COMPARED_CHUNKS} chunks: ours {ours:.3f}, llama-perplexity's {theirs[-1]}"
    )


def compare_sizes(ours: tuple[int, float], peers: dict[str, tuple[int, float]]) -> str:
    """Each file has a size and a KL. Between two of the peer's, the KL is taken to fall by a
    constant factor for each byte."""
    lines = [
        f"The peer's {kind}: {size / 1e6:.0f} MB, KL {kl:.4f}" for kind, (size, kl) in peers.items()
    ]
    kls, sizes = zip(*sorted((kl, size) for size, kl in peers.values()), strict=True)
    equal = np.interp(np.log(ours[1]), np.log(kls), sizes, left=np.nan, right=np.nan)
    return "\n".join([*lines, f"At equal KL, ours is {(equal - ours[0]) / 1e6:.0f} MB smaller"])


def compare_speed(ours: Path, peer: Path) -> str:
    """In llama-cpp-python's own build of llama.cpp, taking turns."""
    cores = usable_cores()
    models = [
        llama_cpp.Llama(str(each), verbose=False, n_threads=cores, n_threads_batch=cores)
        for each in (peer, ours)
    ]
    options = argparse.Namespace(prompt=8, decode=_TIMED_TOKENS, batches=[], clock="wall")
    times = [[seconds(each, options)[1] for each in models] for _ in range(_TIMED_ROUNDS + 1)]
    rows = [(_TIMED_TOKENS, theirs, own) for theirs, own in times[1:]]
    return f"Decoding, with the peer's file as stock: {speed_ratio(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--type", required=True)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument(
        "--korean-answers", type=int, default=0, help="by default, half of --chunks"
    )
    parser.add_argument("--others", nargs="+", default=[])
    for flag in (
        "--pow2",
        "--speed",
        "--sized",
        "--own-text",
        "--llama-imatrix",
        "--llama-perplexity",
    ):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    if options.own_text and options.llama_imatrix:
        parser.error("--llama-imatrix needs text from DATA")
    work, stem = options.work, options.reference.stem
    work.mkdir(exist_ok=True)
    text = work / "fitted.jsonl"
    text.write_text(
        "".join(json.dumps(as_record(d)) + "\n" for d in fitted_documents(options.data))
    )
    variant = f"{options.tokens or 'usual'}{'-pow2' * options.pow2}{'-own' * options.own_text}"
    variant += "-sized" * options.sized
    ours = work / f"{stem}-{options.type}-{variant}.gguf"
    costs = make_ours(options, ours, text)
    print(
        f"{ours.name}: {costs['tokens']:,} tokens, {costs['minutes']:.1f} minutes "
        f"({costs['cpu_minutes']:.1f} of CPU), {costs['gigabytes']:.2f} GB with mapped files",
        flush=True,
    )

    with closing(Runner(open_model(options.reference), RuntimeOptions())) as runner:
        peer, *others = (
            make_peer(options, kind, runner, ours, text, int(costs["tokens"]))
            for kind in (options.type, *options.others)
        )
        texts = test_texts(runner, options.data, options.chunks, options.korean_answers)
        logits = {name: work / f"{stem}-{name}-{len(each)}.logits" for name, each in texts.items()}
        for name in [name for name in texts if not logits[name].exists()]:
            with atomic_output(logits[name]) as pending, pending.open("wb") as file:
                record(runner, texts[name], Recording(file, runner.n_vocab))
    print(f"{ours.stat().st_size / 1e6:.2f} MB; the peer's is {peer.stat().st_size / 1e6:.2f} MB")
    for name, windows in texts.items():
        (documents, surprise, kl), (_, peer_surprise, peer_kl) = (
            measure(path, name, windows, logits[name], work) for path in (ours, peer)
        )
        bootstrap = Bootstrap(documents.astype(np.int64))
        perplexity = bootstrap.mean(surprise - peer_surprise).through(np.exp)
        print(
            f"{name}, {len(kl):,} tokens: KL {kl.mean():.4f}, the peer's {peer_kl.mean():.4f}, "
            f"ratio {interval(bootstrap.ratio(kl, peer_kl), '.2f')}; "
            f"perplexity {np.exp(surprise.mean()):.2f}, ratio {interval(perplexity, '.3f')}",
            flush=True,
        )
    if others:
        files = {"ours": ours, options.type: peer} | dict(zip(options.others, others, strict=True))
        points = {
            kind: (
                path.stat().st_size,
                measure(path, _WIKI, texts[_WIKI], logits[_WIKI], work)[2].mean(),
            )
            for kind, path in files.items()
        }
        print(compare_sizes(points.pop("ours"), points))
    if options.speed:
        print(compare_speed(ours, peer))
    if options.llama_perplexity:
        print(compare_perplexity(ours, options.data / "text/wiki.test.raw"))


if __name__ == "__main__":
    with quiet_log():
        main()
