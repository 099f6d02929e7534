"""The rows of `tools.bench.all`. Each side takes a size and a round, and returns its seconds."""

import json
import os
import pty
import re
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import llama_cpp
from aiohttp import web
from gguf.utility import SafetensorsLocal
from llama_cpp.llama_grammar import LlamaGrammar

import pykls
from pykls._text import read_text
from pykls.convert.fetching import checkpoint_folder
from pykls.server.dialects.framing import DONE, EVENT_STREAM, sse
from pykls.server.dialects.openai import CHAT_CHUNK, chat_choice
from tools.bench.serving import server
from tools.dev.proxies import stand_in

Side = Callable[[int, int], float]
Fields = dict[str, Any]

_CHAT, _TEXT, _EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0}
# Neither lets an answer end before its limit.
_GRAMMAR = 'root ::= ([A-Z] [a-z]* (","? " " [a-z]+)+ ". ")+ "\\x00"'
_PERSON = {"name": {"type": "string", "maxLength": 20}, "age": {"type": "integer"}}
_RECORD = {"type": "object", "properties": _PERSON, "required": [*_PERSON]}
_SCHEMA = {"type": "array", "items": _RECORD, "minItems": 40}
_PASSES = "F16", "Q4_0", "Q4_0"  # of a calibration: the reference, and each arithmetic
_JSON: Fields = {"response_format": {"type": "json_object", "schema": _SCHEMA}}

# The peers that are programs. Each has the number of threads as its first argument.
_LOAD = """
import json, sys, llama_cpp
n, *args = sys.argv[1:]
def load(path, n_ctx=4096, **others):
    threads = dict(n_threads=int(n), n_threads_batch=int(n))
    return llama_cpp.Llama(path, n_ctx=int(n_ctx), verbose=False, **threads, **others)
"""
_START = _LOAD + "llm = load(*args); print('loaded', flush=True)"
_ANSWER = f"""{_LOAD}
path, question, tokens, seed, *schema = args
messages, settings = [dict(role="user", content=question)], dict(seed=int(seed), stream=True)
if schema:
    settings["response_format"] = dict(type="json_object", schema=json.loads(schema[0]))
for chunk in load(path).create_chat_completion(messages, max_tokens=int(tokens), **settings):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
print(f"[{{tokens}} tokens" * (chunk["choices"][0]["finish_reason"] == "length"))
"""
_DECODE = f"""{_LOAD}
length, windows, unscored, *paths = args
for path in paths:
    llm, batch = load(path, length), llama_cpp.llama_batch_init(int(length), 0, 1)
    batch.n_tokens = int(length)
    for at in range(batch.n_tokens):
        batch.token[at], batch.pos[at], batch.logits[at] = 1000 + at, at, at >= int(unscored)
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
    for _ in range(int(windows)):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llm.ctx), False)
        assert llama_cpp.llama_decode(llm.ctx, batch) == 0
"""
_QUANTIZE = f"""{_LOAD}
params = llama_cpp.llama_model_quantize_default_params()
params.nthread, params.ftype = int(n), getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + args[2])
sys.exit(llama_cpp.llama_model_quantize(args[0].encode(), args[1].encode(), params))
"""


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    unit: str
    ours: Side
    peer: str = "none"
    theirs: Side | None = None


class EndedEarly(Exception):
    """The answer is shorter than was asked for, so its round does not count."""


class Clock:
    read: Callable[[], float] = time.perf_counter


def cpu_seconds() -> float:
    """Of this process and all that it has started, on Linux."""

    def living(pid: int) -> float:
        lists = (each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/children"))
        children = map(int, " ".join(lists).split())
        return time.clock_gettime(~pid << 3 | 2) + sum(
            map(living, children)
        )  # that process's clock

    while True:
        with suppress(OSError):  # a thread or a child has just ended
            ended = resource.getrusage(resource.RUSAGE_CHILDREN)
            return living(os.getpid()) + ended.ru_utime + ended.ru_stime


def timed(call: Callable[..., Any], *arguments: Any, **fields: Any) -> tuple[float, str]:
    """The seconds, and the result as text."""
    start, result = Clock.read(), call(*arguments, **fields)
    result = list(result) if isinstance(result, Iterator) else result
    return Clock.read() - start, result if isinstance(result, str) else json.dumps(
        result, default=float
    )


def full(seconds: float, reply: str) -> float:
    if not re.search(r'reason": ?"(length|max_tokens|max_output_tokens)"|\[[\d,]+ tokens', reply):
        raise EndedEarly
    return seconds


def run(*arguments: object, until: bytes | None = None) -> tuple[float, str]:
    """Python on a terminal, to its end or until it shows a mark."""
    screen, terminal = pty.openpty()
    # An installed package has its bytecode, which a clone gets on its first run.
    variables = os.environ | {"TERM": "xterm", "PYTHONDONTWRITEBYTECODE": ""}
    streams: Fields = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    start, shown = Clock.read(), bytearray()
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=variables, **streams) as job:
        os.close(terminal)
        with suppress(OSError):  # which is how a terminal ends
            while not (until and until in shown) and (data := os.read(screen, 2**16)):
                shown += data
        is_done = until in shown if until else job.wait() == 0 or b"JSON was complete" in shown
        seconds = Clock.read() - start
        job.kill()
    os.close(screen)
    if not is_done:
        raise SystemExit(shown.decode(errors="replace"))
    return seconds, shown.decode(errors="replace")


def post(port: int, path: str, **body: Any) -> str:
    with closing(HTTPConnection("127.0.0.1", port)) as link:
        headers = {"Content-Type": "application/json"}
        link.request("POST", path, json.dumps(body | {"model": "any"}).encode(), headers)
        response = link.getresponse()
        if response.status != 200:
            raise SystemExit(f"{path}: {response.read().decode()}")
        return response.read().decode()


def with_layers(source: Path, count: int, folder: Path) -> None:
    """A copy of a checkpoint, whose layers are cut short or repeated."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors*"))
    config = json.loads((source / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))
    tensors, header, end = {}, {}, 0
    for name, tensor in SafetensorsLocal(source / "model.safetensors").tensors.items():
        layer = re.search(r"\d+", name)
        for number in range(int(layer[0]), count, config["num_hidden_layers"]) if layer else [0]:
            tensors[re.sub(r"\d+", str(number), name, count=1)] = tensor
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.data_range.size]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(listing := json.dumps(header).encode()).to_bytes(8, "little") + listing)
        file.writelines(tensor.mmap_bytes().data for tensor in tensors.values())


class Bench(ExitStack):
    """Models, files and servers are made when a row first needs them, and outside its time."""

    def __init__(self, repository: str, text: Path, threads: int, work: Path) -> None:
        super().__init__()
        self.repository, self.text, self.threads, self.work = repository, text, threads, work
        self.words = read_text(text).split()
        self.model, self.f16 = (pykls.resolve(f"{repository}:{each}") for each in ("Q4_0", "F16"))
        self.output = work / "output.gguf"
        self._open: dict[str, Any] = {}
        work.mkdir(parents=True, exist_ok=True)

    def cases(self) -> list[Case]:
        return [*self._python(), *self._served(), *self._proxied(), *self._commands()]

    def passage(self, words: int, turn: int) -> str:
        start = turn * 7919 % (len(self.words) - words)
        return " ".join(self.words[start : start + words])

    def question(self, turn: int) -> str:
        return f"Write a long essay that starts from this: {self.passage(8, turn)}"

    def asking(self, tokens: int, turn: int) -> Fields:
        messages = [{"role": "user", "content": self.question(turn)}]
        return _SAMPLING | {"messages": messages, "max_tokens": tokens, "seed": turn}

    def _features(self) -> Iterator[tuple[str, int, str, Fields, Callable[..., float]]]:
        """What `Llama` and the server both do, given a function of a route and a request.

        With each comes what stock has to be told when it loads the model.
        """

        def prompt(send: Any, words: int, turn: int) -> float:
            return timed(send, _TEXT, prompt=self.passage(words, turn), max_tokens=1)[0]

        def text(send: Any, tokens: int, turn: int, **others: Any) -> float:
            fields = _SAMPLING | {"prompt": self.passage(20, turn), "seed": turn} | others
            return full(*timed(send, _TEXT, **fields, max_tokens=tokens))

        def chat(send: Any, tokens: int, turn: int, **others: Any) -> float:
            return full(*timed(send, _CHAT, **self.asking(tokens, turn), **others))

        def embed(send: Any, count: int, turn: int) -> float:
            texts = [self.passage(20, turn * count + each) for each in range(count)]
            return timed(send, _EMBED, input=texts)[0]

        def long_chat(send: Any, turns: int, turn: int) -> float:
            messages, total = list[Any](), 0.0
            for each in range(turns):
                messages.append({"role": "user", "content": self.passage(12, turn * turns + each)})
                seconds, reply = timed(send, _CHAT, **self.asking(4, turn) | {"messages": messages})
                content = json.loads(reply)["choices"][0]["message"]["content"]
                messages.append({"role": "assistant", "content": content})
                total += seconds
            return total

        yield "a prompt", 50, "words", {}, prompt
        yield "a completion", 10, "tokens", {}, text
        yield "a streamed chat", 10, "tokens", {}, partial(chat, stream=True)
        yield "a grammar", 10, "tokens", {}, partial(chat, grammar=_GRAMMAR)
        yield "a JSON schema", 10, "tokens", {}, partial(chat, **_JSON)
        yield "logprobs", 4, "tokens", {"logits_all": True}, partial(text, logprobs=5)
        yield "embeddings", 2, "texts", {"embedding": True}, embed
        yield "a long chat", 2, "turns", {}, long_chat

    def _llama(self, kind: Any, path: Path, **others: Any) -> Callable[..., Any]:
        if (key := repr((kind, path, others))) not in self._open:
            others |= {"n_threads": self.threads, "n_threads_batch": self.threads}
            if "embedding" in others:
                others["pooling_type"] = llama_cpp.LLAMA_POOLING_TYPE_MEAN
            llm = kind(str(path), n_ctx=4096, verbose=False, **others)
            self._open[key] = self.enter_context(closing(llm))
        llm = self._open[key]
        calls = {_CHAT: llm.create_chat_completion, _TEXT: llm, _EMBED: llm.create_embedding}

        def send(route: str, **fields: Any) -> Any:
            if "grammar" in fields:
                fields["grammar"] = LlamaGrammar.from_string(fields["grammar"])
            return calls[route](**fields)

        return send

    def _python(self) -> Iterator[Case]:
        def side(kind: Any, use: Any, filtered: bool = False, **others: Any) -> Side:
            path = self._calibrated if filtered else lambda: self.model
            return lambda size, turn: use(self._llama(kind, path(), **others), size, turn)

        def start(script: str) -> Side:
            return lambda n, _: run("-c", script, self.threads, self.model, n, until=b"loaded")[0]

        ours = start(_START.replace("llama_cpp", "pykls"))
        yield Case("`Llama`, start-up", 512, "tokens of context", ours, "stock", start(_START))
        for name, size, unit, needs, use in self._features():
            stock = side(llama_cpp.Llama, use, **needs)
            ours = side(pykls.Llama, use, **needs)
            yield Case(f"`Llama`, {name}", size, unit, ours, "stock", stock)
            if name == "a completion":
                for how, ours in {
                    "with a filter": side(pykls.Llama, use, filtered=True),
                    "in exact mode": side(pykls.Llama, use, exact=True),
                }.items():
                    yield Case(f"`Llama`, the same {how}", size, unit, ours, "stock", stock)

    def _server(self, *arguments: object) -> partial[str]:
        if (key := repr(arguments)) not in self._open:
            self._open[key] = self.enter_context(server(*arguments)).base_url.port
        return partial(post, self._open[key])

    def _serve_command(self, *flags: object) -> list[object]:
        return ["pykls", "serve", self.model, "-t", self.threads, *flags]

    def _stock_command(self, **others: object) -> list[object]:
        settings: Fields = {"model": self.model, "n_ctx": 4096, "verbose": False}
        settings |= {"n_threads": self.threads, "n_threads_batch": self.threads}
        settings |= {"logits_all": False, "interrupt_requests": False} | others
        if "embedding" in others:
            settings["kv_overrides"] = "llama.pooling_type=int:1"
        return ["llama_cpp.server", *(f"--{name}={value}" for name, value in settings.items())]

    def _served(self) -> Iterator[Case]:
        def case(name: str, size: int, unit: str, use: Any, *flags: str, **needs: object) -> Case:
            mine, stock = self._serve_command(*flags), self._stock_command(**needs)
            return Case(
                f"`serve`, {name}",
                size,
                unit,
                lambda *given: use(self._server(*mine), *given),
                "stock's server",
                lambda *given: use(self._server(*stock), *given),
            )

        def chat(send: Any, tokens: int, turn: int) -> float:
            return full(*timed(send, _CHAT, **self.asking(tokens, turn), stream=True))

        def in_dialect(path: str, send: Any, tokens: int, turn: int) -> float:
            messages = self.asking(tokens, turn)["messages"]
            options = _SAMPLING | {"num_predict": tokens, "seed": turn}
            fields = {
                "/v1/responses": {"input": messages, "max_output_tokens": tokens},
                "/v1/messages": {"messages": messages, "max_tokens": tokens},
                "/api/chat": {"messages": messages, "options": options},
            }
            return full(*timed(send, path, **fields[path], stream=True))

        def four(send: Any, tokens: int, turn: int) -> float:
            with ThreadPoolExecutor(4) as pool:
                asks = (
                    partial(send, _CHAT, **self.asking(tokens, 4 * turn + each))
                    for each in range(4)
                )
                seconds, replies = timed(pool.map, lambda ask: ask(), asks)
            return min(full(seconds, each) for each in json.loads(replies))

        def beside(path: str, send: Any, words: int, turn: int) -> float:
            with ThreadPoolExecutor(1) as pool:
                long = {"prompt" if path == _TEXT else "input": self.passage(words, turn)}
                load = pool.submit(send, path, **long, max_tokens=1)
                time.sleep(0.03)
                seconds = timed(send, _TEXT, prompt=self.passage(8, -turn), max_tokens=1)[0]
                load.result()
            return seconds

        def start(mark: bytes, command: list[object], flag: str) -> Side:
            return lambda n_ctx, _: run("-m", *command, flag, n_ctx, "--port", 0, until=mark)[0]

        ours = start(b"Serving", self._serve_command(), "-c")
        stock = start(b"Uvicorn running", self._stock_command(), "--n_ctx")
        yield Case("`serve`, start-up", 512, "tokens of context", ours, "stock's server", stock)
        for name, size, unit, needs, use in self._features():
            yield case(name, size, unit, use, *["--embeddings"] * ("embedding" in needs), **needs)
        yield (plain := case("a streamed chat with `--no-exact`", 10, "tokens", chat, "--no-exact"))
        apis = {"Responses": "/v1/responses", "Anthropic": "/v1/messages", "ollama": "/api/chat"}
        for name, path in apis.items():
            row = case(f"{name} API, streamed", 10, "tokens", partial(in_dialect, path))
            yield replace(row, theirs=plain.theirs)  # stock's server has only OpenAI's chats
        yield case("four clients", 5, "tokens each", four)
        yield case("a first token beside a prompt", 70, "words", partial(beside, _TEXT))
        use = partial(beside, _EMBED)
        wait = case("a first token beside an embedding", 35, "words", use, "--embeddings")
        yield replace(wait, peer="none", theirs=None)  # stock's server dies of the two requests

    def _proxied(self) -> Iterator[Case]:
        async def mock(request: web.Request) -> web.Response:
            if request.path != _CHAT:
                status = 200 if request.method == "GET" else 404
                return web.json_response({"data": []}, status=status)
            body = await request.json()
            words = self.passage(body.get("max_tokens", 1), body.get("seed", 0)).split()
            choices = [chat_choice(0, {"content": f" {each}"}) for each in words]
            choices.append(chat_choice(0, {}, finish_reason="length"))
            frames = (sse({"object": CHAT_CHUNK, "choices": [each]}) for each in choices)
            return web.Response(body=b"".join(frames) + DONE, content_type=EVENT_STREAM)

        def before_mock(words: int, tokens: int, turn: int) -> float:
            if "mock" not in self._open:
                self._open["mock"] = self.enter_context(stand_in(mock))
            send = self._server("pykls", "proxy", self._open["mock"])
            messages = [{"role": "user", "content": self.passage(words, -turn)}]
            fields = self.asking(tokens, turn) | {"messages": messages, "stream": True}
            return full(*timed(send, _CHAT, **fields))

        def chat(is_proxied: bool, tokens: int, turn: int) -> float:
            send = direct = self._server(*self._stock_command())
            if is_proxied:
                send = self._server("pykls", "proxy", f"http://127.0.0.1:{direct.args[0]}")
            direct(_TEXT, prompt="Forget the last prompt.", max_tokens=1)
            return full(*timed(send, _CHAT, **self.asking(tokens, turn), stream=True))

        ours, direct = partial(chat, True), partial(chat, False)
        yield Case("`proxy`, a streamed chat", 10, "tokens", ours, "its server alone", direct)
        yield Case("`proxy` before a mock, an answer", 2000, "words", partial(before_mock, 8))
        yield Case(
            "`proxy` before a mock, a prompt",
            3000,
            "words",
            lambda n, turn: before_mock(n, 1, turn),
        )

    def _pykls(self, *arguments: object, until: bytes | None = None) -> float:
        return run("-m", "pykls", *arguments, until=until)[0]

    def _calibrate(self, model: Path, reference: Path, output: Path, tokens: int) -> float:
        flags = ["--reference", reference, "--text", self.text, "--tokens", tokens, "-o", output]
        return self._pykls("calibrate", model, *flags, "-t", self.threads)

    def _calibrated(self) -> Path:
        if not (path := self.work / "calibrated.gguf").exists():
            self._calibrate(self.model, self.f16, path, 8192)
        return path

    def _layered(self, count: int, kind: str = "") -> Path:
        """A checkpoint, or its conversion to a type."""
        folder = self.work / f"{count}-layers"
        if not folder.exists():
            with_layers(checkpoint_folder(self.repository), count, folder)
        if kind and not (folder / f"{kind}.gguf").exists():
            self._pykls("convert", folder, "--type", kind, "-o", folder / f"{kind}.gguf")
        return folder / f"{kind}.gguf" if kind else folder

    def _commands(self) -> Iterator[Case]:
        model, f16, output, layered = self.model, self.f16, self.output, self._layered
        threads, ours = ("-t", self.threads), self._pykls

        def stock(script: str, *arguments: object, until: bytes | None = None) -> float:
            return run("-c", script, self.threads, *arguments, until=until)[0]

        def answer(tokens: int, turn: int, *flags: object) -> float:
            asked = ["-p", self.question(turn), "-n", tokens, "-s", turn, "--temp", 0.8, *flags]
            seconds, shown = run("-m", "pykls", "chat", model, *threads, *asked)
            return full(seconds, shown if f"[{tokens} tokens" in shown else "")

        def script(tokens: int, turn: int, *schema: str) -> float:
            asked = self.question(turn), tokens, turn, *schema
            return full(*run("-c", _ANSWER, self.threads, model, *asked))

        def receipt(tokens: int, turn: int) -> float:
            if not (path := self.work / f"receipt-{tokens}.json").exists():
                answer(tokens, turn, "--receipt", self.work / "receipt.json")
                (self.work / "receipt.json").replace(path)
            return ours("verify", model, "--receipt", path, *threads)

        def requantize(kind: str, count: int, _: int) -> float:
            files = layered(count, kind), "--source", layered(count, "F16"), "-o", output
            return ours("requantize", *files, *threads)

        def quantize(kind: str, count: int, _: int) -> float:
            return stock(_QUANTIZE, layered(count, "F16"), output, kind)

        yield Case(
            *("`chat`, start-up", 512, "tokens of context"),
            lambda n, _: ours("chat", model, "-c", n, "--no-history", *threads, until=b"\x1b[0m>"),
            "stock's load",
            lambda n, _: stock(_START, model, n, until=b"loaded"),
        )
        yield Case("`chat -p` on a terminal", 30, "tokens", answer, "a script with stock", script)
        schema = json.dumps(_SCHEMA)
        yield Case(
            *("`chat -p` with a schema", 10, "tokens"),
            lambda n, turn: answer(n, turn, "-j", schema),
            "a script with stock",
            lambda n, turn: script(n, turn, schema),
        )
        yield Case(
            *("`convert`", 8, "layers"), lambda n, _: ours("convert", layered(n), "-o", output)
        )
        for kind in ("Q4_K_M", "Q8_0"):
            yield Case(
                *(f"`requantize`, {kind}", 8, "layers", partial(requantize, kind)),
                *("`llama_model_quantize`", partial(quantize, kind)),
            )
        yield Case(
            *("`inspect`", 8, "layers"),
            lambda n, _: ours("inspect", layered(n, "Q8_0")),
            "gguf-dump",
            lambda n, _: run("-m", "gguf.scripts.gguf_dump", layered(n, "Q8_0"))[0],
        )
        yield Case(
            *("`verify --receipt`", 20, "tokens", receipt, "bare decoding"),
            lambda n, _: stock(_DECODE, n + 50, 1, 49, model),
        )
        yield Case(
            *("`verify`, on four layers", 8, "tokens"),
            lambda n, _: ours("verify", layered(4, "Q4_0"), "-n", n, "--no-stock", *threads),
        )
        scored = "--reference", f16, "--text", self.text, "-c", 64, *threads
        yield Case(
            *("`eval`", 4, "chunks of 64"),
            lambda n, _: ours("eval", model, *scored, "--chunks", n),
            "bare decoding",
            lambda n, _: stock(_DECODE, 64, n, 32, model, f16),
        )
        yield Case(
            *("`calibrate`, on four layers", 4096, "tokens"),
            lambda n, _: self._calibrate(layered(4, "Q4_0"), layered(4, "F16"), output, n),
            "bare decoding",
            lambda n, _: stock(_DECODE, 256, n // 256, 0, *map(partial(layered, 4), _PASSES)),
        )
