"""`pykls chat`"""

import secrets
import sys
from collections import deque
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import click
import llama_cpp

from pykls._upstream import quiet_log
from pykls.cli import answers, options
from pykls.cli.conversation import ChatModel, Conversation
from pykls.cli.course_plot import plot_course
from pykls.cli.printing import INTERRUPTED, can_erase, note
from pykls.cli.questions import argument_text, single_question, typed_questions
from pykls.cli.templates import read_template, reasoning_arguments
from pykls.decoding.checks import INT32_MAX
from pykls.decoding.loading import MAX_CONTEXT, trained_context
from pykls.evaluation.plot import check_can_plot
from pykls.files.resolve import open_named
from pykls.llama import is_filtering, latest_course

_CONTEXT = 4096
_TEMPERATURE = 0.6
_SEEDS = click.IntRange(-1, llama_cpp.LLAMA_DEFAULT_SEED - 1)


@click.command()
@click.argument("model")
@click.option("-p", "--prompt", help="Answer this and exit. Piped input is added after it.")
@click.option("-sys", "--system-prompt", "--system", "system", help="The system prompt.")
@click.option("--json", "as_json", is_flag=True, help="Print each answer and its report as JSON.")
@click.option("--no-guard", is_flag=True, help="Never rewind.")
@click.option("--no-kls", is_flag=True, help="Never filter logits.")
@click.option(
    "-n",
    "--predict",
    "--n-predict",
    "max_tokens",
    type=click.IntRange(-1, INT32_MAX),
    help="The most tokens in an answer.  [default: -1, as many as fit]",
)
@click.option(
    "-c",
    "--ctx-size",
    "context",
    type=click.IntRange(0, MAX_CONTEXT),
    help=f"Tokens of context; 0 for the model's own.  [default: at most {_CONTEXT}]",
)
@options.threads
@options.gpu_layers
@click.option("-s", "--seed", type=_SEEDS, default=-1, help="[default: -1, a fresh one]")
@click.option(
    "--temp",
    "temperature",
    type=options.Number(0, 100),
    default=_TEMPERATURE,
    show_default=True,
    help="Temperature; 0 always takes the likeliest token.",
)
@click.option("--top-k", type=click.IntRange(0, INT32_MAX), help="0 turns it off.")
@click.option("--top-p", type=options.Number(0, 1), help="1 turns it off.")
@click.option("--min-p", type=options.Number(0, 1), help="0 turns it off.")
@click.option(
    "--repeat-penalty", type=options.Number(0, 100, min_open=True), help="1 turns it off."
)
@click.option(
    "--reasoning",
    type=click.Choice(["on", "off", "auto"]),
    default="auto",
    help="Whether a reasoning model thinks first.  [default: auto, as its template says]",
)
@click.option(
    "--reasoning-budget",
    type=click.IntRange(-1, INT32_MAX),
    default=-1,
    help="The most tokens of thinking.  [default: -1, no limit]",
)
@click.option(
    "--chat-template-file", type=Path, metavar="FILE", help="A Jinja template to use instead."
)
@click.option("--chat-template-kwargs", metavar="JSON", help="An object of template variables.")
@click.option(
    "--plot", type=Path, metavar="FILE", help="Draw the guard's view of the latest answer."
)
@click.option("-v", "--verbose", is_flag=True, help="Show llama.cpp's log.")
def chat(
    model: str,
    prompt: str | None,
    system: str | None,
    as_json: bool,
    no_guard: bool,
    no_kls: bool,
    context: int | None,
    threads: int | None,
    gpu_layers: int,
    seed: int,
    reasoning: str,
    reasoning_budget: int,
    chat_template_file: Path | None,
    chat_template_kwargs: str | None,
    plot: Path | None,
    verbose: bool,
    **sampling: Any,
) -> int:
    """Chat with a model.

    MODEL is a GGUF file, any shard of one, or a hub repository as org/repo[:QUANT].
    """
    if sampling["max_tokens"] == 0:
        raise click.BadParameter("0 tokens is no answer; -1 means no limit.", param_hint="'-n'")
    if sampling["max_tokens"] == -1:
        del sampling["max_tokens"]
    if plot and no_guard:
        raise click.UsageError("--plot draws what the guard sees, so it cannot go with --no-guard.")
    if plot:
        check_can_plot(plot)
    template = read_template(chat_template_file) if chat_template_file else None
    thinking = reasoning_arguments(reasoning, reasoning_budget, chat_template_kwargs)
    question = single_question(prompt)
    system = argument_text(system or "", "--system")
    seed = secrets.randbits(31) if seed == -1 else seed
    file = open_named(model)
    with (
        nullcontext() if verbose else quiet_log(),
        closing(
            ChatModel(
                file.path,
                guard=not no_guard,
                kls=not no_kls,
                n_ctx=min(_CONTEXT, trained_context(file)) if context is None else context,
                n_threads=threads,
                n_threads_batch=threads,
                n_gpu_layers=gpu_layers,
                verbose=verbose,
                **thinking,
            )
        ) as llm,
    ):
        if template is not None:
            llm.use_template(template, str(chat_template_file))
        given = {name: value for name, value in sampling.items() if value is not None}
        conversation = Conversation(llm, system, seed, given, notify=note)
        if "tokenizer.chat_template" not in llm.metadata:
            note("[this model has no chat template, and may not be made for chat]")
        if question is not None:
            finished = _answer(llm, conversation, question, as_json, plot)
            if not as_json:
                note(f"[seed {seed}]")
            return 0 if finished else INTERRUPTED

        filtered = ", filter on" if is_filtering(llm) else ""
        note(f"{file.path.name}, context {llm.n_ctx()}, seed {seed}{filtered}")
        note("Ctrl-C ends an answer, Ctrl-D the chat. Alt-Enter starts a new line.")
        for question in typed_questions():
            try:
                _answer(llm, conversation, question, as_json, plot)
            except ValueError as error:
                note(f"pykls: {error}", dim=False)
            note("")
        return 0


def _answer(
    llm: ChatModel, conversation: Conversation, question: str, as_json: bool, plot: Path | None
) -> bool:
    """Print the answer. False if the user interrupted it."""
    live = not as_json and can_erase(sys.stdout)
    earlier_report = llm.last_report
    try:
        with closing(conversation.ask(question)) as events:
            if live:
                answers.show_live(events, lambda: conversation.reasoning_chars)
            else:
                deque(events, maxlen=0)
    except KeyboardInterrupt:
        finished = False
    else:
        finished = True

    report = llm.last_report
    if report is None or report is earlier_report:  # interrupted before the answer began
        return finished
    if as_json:
        answers.print_json(conversation.answer, conversation.reasoning_chars, report)
    else:
        if not live:
            answers.print_text(conversation.answer)
        answers.summarise(report)
    if plot and (course := latest_course(llm)):
        plot_course(course, plot)
    return finished
