import pytest
from click.testing import CliRunner

from pykls.cli import cli
from pykls.convert.conversion import convert
from tests.helpers.checkpoints import write_checkpoint
from tests.helpers.quantized import random_weights, write_pair
from tests.helpers.windows import shell_words


def run(*arguments):
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def advice(*arguments):
    """The arguments of the `pykls quantize` that a command points to."""
    return shell_words(run(*arguments).stderr.partition("  pykls quantize ")[2])


def pair(folder, kind="Q4_0", source_type="F16"):
    tensors = {f"blk.{at}.weight": (random_weights(4, 256, seed=at), kind) for at in range(20)}
    return write_pair(folder, tensors, source_type)


def test_requantize_names_each_tensor_only_if_asked(tmp_path):
    command = ("requantize", pair(tmp_path)[0], "--dry-run")
    heading, total, outcome = run(*command).stdout.splitlines()
    assert total.startswith("20 tensors  Q4_0")
    assert heading.index("Type") == total.index("Q4_0")
    verbose = run(*command, "-v").stdout
    assert verbose.count("blk.") == 20
    assert verbose.split()[-len(f"{total} {outcome}".split()) :] == f"{total} {outcome}".split()
    assert run(*command, "--json", "-v").stdout == run(*command, "--json").stdout


def test_the_advice_is_a_command_to_paste(tmp_path):
    (model, source), output = pair(tmp_path), tmp_path / "my model.gguf"
    command = ("requantize", model, "--source", source, "-o", output)
    assert advice(*command) == [str(source), "--type", "Q4_0", "--pow2", "-o", str(output)]
    assert advice(*command, "--promote")[2] == "Q4_K_S"
    assert advice(*command, "--json") == []
    assert advice("requantize", output, "--dry-run") == []  # nothing is left to requantize


@pytest.mark.parametrize(
    ("kind", "source_type", "expected"),
    [("Q4_0", "Q6_K", "SOURCE --type Q4_0 --pow2 -o OUT"), ("Q8_0", "F16", "")],
)
def test_the_advice_fits_what_quantize_takes_and_gains(tmp_path, kind, source_type, expected):
    model, source = pair(tmp_path, kind, source_type)
    assert advice("requantize", model, "--source", source, "--dry-run") == expected.split()


def test_the_advice_names_the_checkpoint_that_a_model_came_from(tmp_path):
    folder, output = write_checkpoint(tmp_path / "checkpoint"), tmp_path / "out.gguf"
    assert advice("convert", folder, "--type", "Q4_0", "--pow2", "-o", output)[0] == str(folder)
    convert(folder, output, "Q4_0", "tiny", "org/tiny")
    assert advice("requantize", output, "--dry-run")[0] == "org/tiny"
