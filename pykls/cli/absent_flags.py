"""What to say when someone gives a flag of llama.cpp's that pykls lacks."""

import re

import click

from pykls.cli.sampling import SETTINGS

_ADVICE = {
    **dict.fromkeys(
        ("-no-cnv", "--no-conversation", "-st", "--single-turn"), "-p answers once and exits"
    ),
    **dict.fromkeys(
        ("-cnv", "--conversation", "-i", "--interactive"), "without -p, a chat is interactive"
    ),
    **dict.fromkeys(("-f", "--file"), "pipe the file in, as in `pykls chat MODEL < FILE`"),
    **dict.fromkeys(
        ("--mmproj", "--mmproj-url", "--no-mmproj", "--image", "--audio"),
        "pykls reads only text, and runs such a model without its projector",
    ),
    "--jinja": "Jinja templates are always on",
    **{f"--{name}": "use /set in a chat, or a request's field in a server" for name in SETTINGS},
}


class LlamaCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, list(args))
        except click.NoSuchOption as error:
            absent = error.option_name
            if absent not in _ADVICE:
                raise
        except click.BadParameter as error:
            # Click reads -no-cnv as -n with the value "o-cnv".
            ours = {flag for each in self.params for flag in each.opts}
            misread = (each for each in args if re.fullmatch("-[a-z][a-z-]+", each))
            flags = error.param.opts if error.param else []
            absent = next((each for each in misread if each not in ours and each[:2] in flags), "")
            if not absent:
                raise
        advice = _ADVICE.get(absent, "--help lists the flags")
        raise click.UsageError(f"there is no flag {absent}; {advice}.")
