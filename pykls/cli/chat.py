"""`pykls chat`"""

import secrets
import sys
import threading
from collections import deque
from collections.abc import Generator
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from pykls.backend.aborts import on_abort
from pykls.chat.conversation import Conversation
from pykls.chat.json_schema import schema_grammar
from pykls.cli.absent_flags import LlamaCommand
from pykls.cli.model_flags import ModelChoice, model_flags
from pykls.cli.sampling import SETTINGS
from pykls.cli.schemas import as_usage_error, given_schema
from pykls.cli.terminal import answers
from pykls.cli.terminal.commands import Commands, recap
from pykls.cli.terminal.history import History, last_chat
from pykls.cli.terminal.printing import CUT_SHORT, INTERRUPTED, can_erase, note, wrapped_note
from pykls.cli.terminal.questions import argument_text, single_question
from pykls.engine.events import Event, finish_reason
from pykls.receipts.record import check_can_save, save_receipt
from pykls.sampling.params import SamplingParams

_AFTER_PROMPT = 0.1  # seconds


@click.command(cls=LlamaCommand)
@click.option("-p", "--prompt", help="Answer this and exit. Piped input is added after it.")
@click.option("-sys", "--system-prompt", "--system", "system", help="The system prompt.")
@click.option("--continue", "resumes", is_flag=True, help="Go on with the last chat.")
@click.option("--no-history", is_flag=True, help="Store neither this chat nor what you type.")
@click.option("--json", "as_json", is_flag=True, help="Print each answer and its report as JSON.")
@click.option("--hide-thinking", is_flag=True, help="Show a reasoning model's answers alone.")
@click.option(
    "-s", "--seed", type=SETTINGS["seed"].kind, default=-1, help="[default: -1, a fresh one]"
)
@click.option("-j", "--json-schema", metavar="SCHEMA", help="Answer in JSON that fits this schema.")
@click.option("-jf", "--json-schema-file", type=Path, metavar="FILE", help="The same, from a file.")
@click.option(
    "--plot", type=Path, metavar="FILE", help="Draw the guard's view of the latest answer."
)
@click.option(
    "--receipt",
    type=Path,
    metavar="FILE",
    help="Write a record of the latest answer, for `pykls verify`. It implies --exact.",
)
@model_flags
def chat(
    prompt: str | None,
    system: str | None,
    resumes: bool,
    no_history: bool,
    as_json: bool,
    hide_thinking: bool,
    seed: int,
    json_schema: str | None,
    json_schema_file: Path | None,
    plot: Path | None,
    receipt: Path | None,
    **flags: Any,
) -> int:
    """Chat with a model.

    MODEL is a GGUF file, any shard of one, a hub repository as org/repo[:QUANT], or a name that
    `pykls models` lists.
    """
    if plot and flags["no_guard"]:
        raise click.UsageError("--plot draws what the guard sees, so it cannot go with --no-guard.")
    if plot:
        from pykls.evaluation.plot import check_can_plot

        check_can_plot(plot)
    if receipt and flags["exact"] is False:
        raise click.UsageError("--receipt needs exact mode, so it cannot go with --no-exact.")
    flags["exact"] = True if receipt else flags["exact"]
    schema = given_schema(json_schema, json_schema_file)
    if receipt and (schema is not None or flags["lora"] or flags["lora_scaled"]):
        other = "a JSON schema, whose allowed tokens depend on the version of llguidance"
        other = "a LoRA adapter, which is no part of the model's file" if schema is None else other
        raise click.UsageError(f"--receipt cannot go with {other}.")
    if receipt:
        check_can_save(receipt)
    if flags["reasoning_budget"] is None and not (flags["no_guard"] or receipt):
        flags["reasoning_budget"] = "auto"
    choice = ModelChoice(flags)
    question = single_question(prompt)
    resumed = last_chat() if resumes else None
    # A script's question is no chat, and must not take the place of one.
    history = History(not no_history and (question is None or resumes), resumed)
    system = (
        resumed.system if resumed and system is None else argument_text(system or "", "--system")
    )
    seed = secrets.randbits(31) if seed == -1 else seed
    # While llama.cpp loads the model, Python has nothing else to do.
    slow = ["keyboard"] if question is None else ["screen"] * can_erase(sys.stdout)
    threading.Thread(target=_import_terminal, args=slow).start()
    with choice.loaded() as hosted:
        llm = hosted.llm
        with as_usage_error():
            grammar = None if schema is None else schema_grammar(llm.vocab.grammars, schema)
        sampling = SamplingParams(**hosted.sampling, seed=seed, grammar=grammar)
        conversation = Conversation(
            llm, system, sampling, hosted.max_tokens, wrapped_note, bool(receipt)
        )
        conversation.shows_thought = not hide_thinking
        conversation.chat.turns += resumed.turns if resumed else []
        show = partial(_show, conversation, as_json, plot, receipt, question is None)
        if question is None:
            names = " + ".join([llm.file.name, *(each.path.name for each in llm.adapters)])
            extras = ", filter on" * bool(llm.kls) + ", JSON schema on" * bool(grammar)
            wrapped_note(f"{names}, {llm.kernels}, context {llm.n_ctx}, seed {seed}{extras}")
        if not llm.template.source:
            note("[this model has no chat template, and may not be made for chat]")
        if question is not None:
            finished = show(conversation.ask(question))
            history.store(conversation.chat)
            note(f"[{llm.kernels}, seed {seed}]")
            report = conversation.report
            if not (finished and report):
                return INTERRUPTED
            if grammar and report.stop_cause == "length":
                # A script must not take the start of a value for all of it.
                raise ValueError("the answer was cut off before its JSON was complete")
            is_callers = report.stop_cause == "length" and not (
                conversation.is_cramped or answers.erased_tokens(report)
            )
            is_whole = is_callers or finish_reason(report) == "stop"
            only_thought = conversation.thought and not conversation.reply
            return 0 if is_whole and not only_thought else CUT_SHORT

        wrapped_note("Ctrl-C ends an answer, Ctrl-D the chat. /help lists the commands.")
        if resumed:
            recap(resumed, "the last chat")
        # Nor has it while the user types.
        threading.Timer(_AFTER_PROMPT, _import_terminal, ["screen"] * can_erase(sys.stdout)).start()
        with on_abort(lambda _: history.say_how_to_resume()):
            _converse(Commands(llm, conversation, show), conversation, history, receipt)
        return 0


def _import_terminal(*modules: str) -> None:
    for name in modules:
        import_module(f"pykls.cli.terminal.{name}")


def _converse(
    commands: Commands, conversation: Conversation, history: History, receipt: Path | None
) -> None:
    from pykls.cli.terminal.keyboard import typed_lines

    for line in typed_lines(history.typed()):
        had_receipt = bool(conversation.receipt)
        try:
            history.add_typed(line)
            try:
                if not commands.run(line):
                    break
            finally:
                history.store(conversation.chat)
        except (ValueError, OSError) as error:
            wrapped_note(f"pykls: {error}", dim=False)
        except KeyboardInterrupt:
            note("[stopped]")
        if had_receipt and not conversation.receipt:
            wrapped_note(f"[{receipt} still holds the last receipt that was written]")
        note("")


def _show(
    conversation: Conversation,
    as_json: bool,
    plot: Path | None,
    receipt: Path | None,
    is_chatting: bool,
    events: Generator[Event, None, None],
) -> bool:
    """Print the answer. False if the user interrupted it."""
    live = not as_json and can_erase(sys.stdout)
    turns = list(conversation.chat.turns)
    try:
        with closing(events):
            if live:
                answers.show_live(events, conversation)
            else:
                deque(events, maxlen=0)
    except KeyboardInterrupt:
        finished = False
    else:
        finished = True

    report = conversation.report
    if not finished and not (report and conversation.reply):  # it was still reading or thinking
        conversation.chat.turns[:] = turns
        if is_chatting:
            gap = "" if report or live else "\n"  # after the terminal's own ^C
            wrapped_note(f"{gap}[stopped before the answer began, so the chat is as it was]")
    if report is None:
        return finished
    try:
        if receipt and conversation.receipt:  # before the summary, which says that all is done
            save_receipt(conversation.receipt, receipt)
    finally:
        if as_json:
            answers.print_json(conversation, report)
        else:
            if not live:
                answers.print_text(conversation.reply)
            answers.summarise(conversation, report, is_chatting)
    if receipt and not conversation.receipt:
        note(f"[an answer that was stopped has no receipt, so {receipt} was not written]")
    if plot and (trace := conversation.trace):
        from pykls.cli.terminal.trace_plot import plot_trace

        plot_trace(trace, plot)
    return finished
