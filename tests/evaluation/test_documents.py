import json
import unicodedata

import pytest

from pykls._text import read_text
from pykls.evaluation.documents import Document, split_documents
from tests.helpers.scripts import prose

LINES = [f"Café {prose(150, seed).decode().strip()}." for seed in range(60)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(tmp_path, text, name="text.txt", encoding="utf-8"):
    path = tmp_path / name
    path.write_bytes(text.encode(encoding))
    return split_documents(path, read_text(path))


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("join", "encoding"),
    [("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "utf-8"), (" \n\n \n", "utf-8")],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, as_json, join, encoding):
    lines = [json.dumps({"text": line}, ensure_ascii=False) if as_json else line for line in LINES]
    clean = read(tmp_path, "\n".join(lines))
    saved = unicodedata.normalize("NFD", join + join.join(lines) + join)
    assert read(tmp_path, saved, encoding=encoding) == clean
    assert "\n".join(document.text for document in clean) == "\n".join(LINES)
    assert len(clean) == (60 if as_json else 5)


def test_one_endless_line_is_still_cut_into_sections(tmp_path):
    assert len(read(tmp_path, " ".join(LINES * 2))) > 5


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"id": 1, "Messages": [*CHAT, {"role": "user", "content": "unanswered"}]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, CHAT[1]]},
    ],
)
def test_chats_are_read_in_their_usual_shapes(tmp_path, record):
    assert read(tmp_path, json.dumps(record), "c.jsonl") == [Document("Hello", (("user", "Hi"),))]


def test_a_json_array_is_read_and_copies_are_dropped(tmp_path):
    text = json.dumps([{"text": "a"}, {"text": "b"}, {"text": "a"}, {"text": None}], indent=2)
    assert read(tmp_path, text, "d.json") == [Document("a"), Document("b")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "cut', "line 3, is not valid JSON"),
        ('{"body": "x"}', 'line 3: expected "text" or "messages", found body'),
        ('{"text": 5}', "line 3: expected text, found int"),
        (json.dumps({"messages": CHAT[:1]}), "line 3: .* no assistant"),
        ("[" * 10**5, "line 3"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, f'{{"text": "fine"}}\n\n{line}', "d.jsonl")
