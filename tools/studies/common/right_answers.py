"""Sixty right answers that repeat themselves, each with the request that calls for it.

A model wrote them without sight of the guard. The last twenty are not in English.
"""

# ruff: noqa: RUF001

import base64
import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import permutations, product


@dataclass(frozen=True)
class RightAnswer:
    name: str
    request: str
    text: str


def _each(form: str, values: Iterable[object], gap: str = "\n") -> str:
    return gap.join(form.replace("@", str(value)) for value in values)


def _copies(form: str, count: int, gap: str = "\n") -> str:
    """`@` stands for the copy's number."""
    return _each(form, range(1, count + 1), gap)


def _grid(rows: Iterable[Iterable[object]], gap: str = " ") -> str:
    return "\n".join(_each("@", row, gap) for row in rows)


def _table(head: str, rows: Iterable[Iterable[object]]) -> str:
    names = head.split(",")
    return _each("| @ |", _grid([names, ["---"] * len(names), *rows], " | ").split("\n"))


def _code(language: str, *parts: str) -> str:
    return "\n".join([f"```{language}", *parts, "```"])


# fmt: off
_ENGLISH_PROSE = {
    "Hare Krishna": (
        "Write out the Hare Krishna maha-mantra sixteen times so I can read along.",
        _copies("Hare Krishna, Hare Krishna, Krishna Krishna, Hare Hare\n"
                "Hare Rama, Hare Rama, Rama Rama, Hare Hare", 16, "\n\n")),
    "chaplet": (
        "Type the five decades of the Divine Mercy chaplet, with the prayer for every bead.",
        _copies("Decade @\nEternal Father, I offer You the Body and Blood, Soul and Divinity of "
                "Your dearly beloved Son, in atonement for our sins and those of the whole world.\n"
                + _copies("For the sake of His sorrowful Passion, have mercy on us and on the "
                          "whole world.", 10), 5, "\n\n")),
    "jam labels": (
        "My label sheet is 3 across and 14 down. Fill it with: Damson jam, made in September, "
        "keep cool once open",
        _copies("Damson jam, made in September, keep cool once open", 42)),
    "permission slips": (
        "A tear-off permission slip for the zoo trip, one per child. There are 28 in the class.",
        _copies("I allow __________ to go on the zoo trip.\nSigned: __________  Date: ______\n"
                "Emergency phone: __________", 28, "\n- - - - - - - - - -\n")),
    "filler paragraph": (
        "I need about 900 words of filler for a layout. Just use 'This text is only a "
        "placeholder.' over and over.",
        _copies("This text is only a placeholder.", 150, " ")),
    "round": (
        "Lyric sheet for Row, Row, Row Your Boat as a round: four groups, each sings it thrice.",
        _copies("Group @\n" + _copies("Row, row, row your boat, gently down the stream,\nMerrily, "
                "merrily, merrily, merrily, life is but a dream.", 3), 4, "\n\n")),
    "box breathing": (
        "Script for eight minutes of box breathing, four seconds a side. A text-to-speech voice "
        "will read it, so nothing can be abbreviated.",
        _copies(_each("@, two, three, four.", ["In", "Hold", "Out", "Hold"], " "), 30)),
    "knitting": (
        "I lose my place in patterns. Spell out every stitch of 12 rows of 2x2 rib on 40 stitches.",
        _copies("Row @: " + _copies("knit, knit, purl, purl", 10, ", "), 12)),
}

_ENGLISH = {
    "identity matrix": (
        "Print the 32x32 identity matrix in full.",
        _code("", _grid([int(r == c) for c in range(32)] for r in range(32)))),
    "Laplacian": (
        "Show the 1D finite-difference Laplacian on 24 points as a LaTeX bmatrix, no ellipses.",
        _code("latex", "\\begin{bmatrix}", _each("@ \\\\", (_each("@", (
            {0: -2, 1: 1}.get(abs(r - c), 0) for c in range(24)), " & ") for r in range(24))),
            "\\end{bmatrix}")),
    "one seventh": ("What is 1/7 to 1200 decimal places?", "0." + "142857" * 200),
    "power of ten": ("Write out 10^999 with thousands separators.", "1" + ",000" * 333),
    "attention mask": (
        "My input has 37 tokens and is padded to 512. Give the attention mask as a Python list.",
        _code("python", str([1] * 37 + [0] * 475))),
    "uniform prior": (
        "Uniform distribution over 250 classes as a JSON array please",
        json.dumps([0.004] * 250)),
    "truth table": (
        "Truth table for a seven-input AND gate.",
        _table("A,B,C,D,E,F,G,Out", ([*b, int(all(b))] for b in product((0, 1), repeat=7)))),
    "permutations": (
        "List all the orderings of the letters ABCDEF.",
        _each("@", map("".join, permutations("ABCDEF")), ", ")),
    "hex dump": (
        "What does `head -c 1024 /dev/zero | xxd` print?",
        _code("", *(f"{at:08x}: {'0000 ' * 8} {'.' * 16}" for at in range(0, 1024, 16)))),
    "base64 silence": (
        "Base64 of 1500 zero bytes, wrapped as in MIME.",
        _code("", base64.encodebytes(bytes(1500)).decode().strip())),
    "ping": (
        "Show sample output of ping -c 60 on a quiet loopback, for my slides.",
        _code("", _copies("64 bytes from 127.0.0.1: icmp_seq=@ ttl=64 time=0.04 ms", 60),
              "\n60 packets transmitted, 60 received, 0% packet loss")),
    "stack trace": (
        "Give me a Java StackOverflowError trace 200 frames deep to test my log folding.",
        _code("", 'Exception in thread "main" java.lang.StackOverflowError',
              _copies("\tat com.shop.Tree.depth(Tree.java:42)", 200))),
    "duplicate rows": (
        "A CSV to test deduplication: the same order eighty times, then one different order.",
        _code("csv", "customer,item,price", _copies("Ada Moss,kettle,24.90", 80), "Bo Li,mug,4")),
    "tile map": (
        "Roguelike map of an empty room, 60 wide and 30 high, # for walls and . for floor.",
        _code("", "#" * 60, _copies("#" + "." * 58 + "#", 28), "#" * 60)),
    "PPM flag": (
        "Write the French flag as a plain PPM image, 24 by 16 pixels.",
        _code("", "P3\n24 16\n255", _grid(
            [["0 85 164"] * 8 + ["255 255 255"] * 8 + ["239 65 53"] * 8] * 16, "  "))),
    "SVG graph paper": (
        "SVG graph paper, 500 px square, a line every 10 px. My cutter only knows <line>.",
        _code("svg", '<svg viewBox="0 0 500 500" stroke="gray">', *(
            _each(f"  <line {ends}/>", range(0, 501, 10)) for ends in
            ('x1="@" y1="0" x2="@" y2="500"', 'x1="0" y1="@" x2="500" y2="@"')), "</svg>")),
    "year options": (
        "HTML dropdown for year of birth, from 2025 back to 1900.",
        _code("html", '<select name="born">',
              _each('  <option value="@">@</option>', range(2025, 1899, -1)), "</select>")),
    "CSS widths": (
        "Plain CSS utility classes for every whole percentage of width.",
        _code("css", _copies(".w-@ {\n  width: @%;\n}", 100))),
    "nop delay": (
        "AVR assembly that waits exactly 300 cycles using only nop. No loops or macros.",
        _code("asm", "wait:", _copies("    nop", 300))),
    "unrolled loop": (
        "Fully unroll this: for (int i = 0; i < 128; i++) sum += a[i] * b[i];",
        _code("c", _each("sum += a[@] * b[@];", range(128)))),
    "isdigit table": (
        "C lookup table that tells for any byte whether it is an ASCII digit. All entries.",
        _code("c", "static const bool is_digit[256] = {", *("    " + _each("@,", (
            str(48 <= at + i < 58).lower() for i in range(8)), " ") for at in range(0, 256, 8)),
            "};")),
    "G-code": (
        "G-code to peck the same hole 50 times: down to Z-2, dwell, back up. No canned cycles.",
        _code("gcode", "G21 G90", _copies("G1 Z-2.0 F100\nG4 P0.5\nG0 Z5.0", 50), "M30")),
    "drum tab": (
        "Drum tab for thirty-two bars of a basic rock beat, two bars a line, no repeat signs.",
        _code("", _copies("HH|x-x-x-x-x-x-x-x-|x-x-x-x-x-x-x-x-|\nSD|----o-------o---|----o-------o"
                          "---|\nBD|o-------o-------|o-------o-------|", 16, "\n\n"))),
    "subtitles": (
        "An SRT file that shows [Music] for the first 50 s of every minute, for an hour.",
        _code("srt", "\n\n".join(f"{m + 1}\n00:{m:02}:00,000 --> 00:{m:02}:50,000\n[Music]"
                                 for m in range(60)))),
    "nested JSON": (
        "JSON nested 150 levels deep under the key child, minified, to test a depth limit.",
        '{"child":' * 150 + "null" + "}" * 150),
    "empty inventory": (
        "Save file for a new player in my game: all 120 inventory slots are empty (item null, "
        "count 0, locked false). Pretty-printed JSON.",
        _code("json", json.dumps([{"item": None, "count": 0, "locked": False}] * 120, indent=2))),
    "sitemap": (
        "sitemap.xml for example.org/page/1 to /page/110, all weekly with priority 0.5",
        _code("xml", "<urlset>", _copies(
            "  <url>\n    <loc>https://example.org/page/@</loc>\n    <changefreq>weekly"
            "</changefreq>\n    <priority>0.5</priority>\n  </url>", 110), "</urlset>")),
    "pin constraints": (
        "Vivado XDC: set LVCMOS33 and fast slew on each bit of data[47:0], no wildcards.",
        _code("tcl", _each("set_property IOSTANDARD LVCMOS33 [get_ports {data[@]}]\n"
                           "set_property SLEW FAST [get_ports {data[@]}]", range(48)))),
    "BIO tags": (
        "Example CoNLL tag sequence for 600 tokens in which only the last two are a person.",
        _each("@", ["O"] * 598 + ["B-PER", "I-PER"], " ")),
    "CAG repeat": (
        "FASTA record of a synthetic sequence with 400 CAG repeats.",
        _code("", ">synthetic_CAG400", _copies("CAG" * 20, 20))),
    "Hanoi": (
        "Every move for Towers of Hanoi with seven discs.",
        "\n".join(f"Move a disc from {'ABC'[(m & m - 1) % 3]} to {'ABC'[((m | m - 1) + 1) % 3]}."
                  for m in range(1, 128))),
    "spreadsheet row": (
        "Give me a tab-separated block to paste into Excel: 30 rows of 12 cells, all N/A.",
        _code("", _grid([["N/A"] * 12] * 30, "\t"))),
}

_FOREIGN_PROSE = {
    "tasbih": (
        "اكتب تسبيح ما بعد الصلاة كاملاً، كل ذكر ثلاثاً وثلاثين مرة دون اختصار.",
        "\n\n".join(_copies(w, 33) for w in ("سبحان الله", "الحمد لله", "الله أكبر"))),
    "Ram naam": (
        "मेरी जप पुस्तिका के लिए «श्री राम जय राम जय जय राम» इक्यावन बार लिखिए।",
        _copies("श्री राम जय राम जय जय राम", 51)),
    "Kyrie": (
        "Напиши «Господи, помилуй» сорок раз, как читают на часах, без сокращений.",
        _copies("Господи, помилуй.", 40, " ")),
    "copied lines": (
        "老师罚我把“我以后一定按时完成作业”抄一百遍，帮我打出来。",
        _copies("我以后一定按时完成作业。", 100)),
    "nembutsu": (
        "写経の練習用に「南無阿弥陀仏」を煩悩の数だけ書いてください。",
        _copies("南無阿弥陀仏", 108, "　")),
    "litany": (
        "Scrivi una litania dei santi con questi nomi, da ripetere per i nove giorni della "
        "novena: Pietro, Paolo, Marco, Luca, Matteo, Francesco.",
        _copies("Giorno @\n" + _each("San @, prega per noi.", [
            "Pietro", "Paolo", "Marco", "Luca", "Matteo", "Francesco"]), 9, "\n\n")),
    "vouchers": (
        "Necesito 45 vales iguales para recortar: «Vale por una bebida en la fiesta del barrio».",
        _copies("Vale por una bebida en la fiesta del barrio", 45, "\n\n")),
}

_FOREIGN = {
    "zero matrix": (
        "请完整写出一个20行30列的零矩阵，用浮点数表示。",
        "矩阵如下：\n\n" + _code("", _grid([["0.0"] * 30] * 20))),
    "manuscript paper": (
        "四百字詰めの原稿用紙を□で作ってください。", _copies("□" * 20, 20)),
    "survey": (
        "설문 문항 50개에 대한 5점 척도 응답표를 마크다운으로 만들어 주세요.",
        _table("문항,매우 나쁨,나쁨,보통,좋음,매우 좋음",
               ([f"{n}번", *"☐" * 5] for n in range(1, 51)))),
    "retry log": (
        "Нужен пример лога: сервис 70 раз не может подключиться к базе, потом подключается.",
        _code("", _copies("ОШИБКА нет соединения с базой, повтор через 5 с", 70), "Подключено")),
    "ones vector": (
        "Γράψε ένα διάνυσμα με πεντακόσιες μονάδες, χωρίς αποσιωπητικά.",
        "Το διάνυσμα είναι:\n\n" + str([1] * 500)),
    "flat fees": (
        "צור קובץ CSV לוועד הבית: דירות 1 עד 64, כל דירה חייבת 250 שקלים ועדיין לא שילמה.",
        _code("csv", "דירה,סכום,מצב", _copies("@,250,לא שולם", 64))),
    "placeholder cards": (
        "ขอ HTML การ์ดสินค้าตัวอย่างที่เหมือนกัน 24 ใบ เขียนให้ครบทุกใบ",
        _code("html", _copies('<div class="card">\n  <h3>ชื่อสินค้า</h3>\n</div>', 24))),
    "one third": (
        "Écris un tiers avec mille cinq cents décimales.", "Voici : 0," + "3" * 1500),
    "chessboard": (
        "Gib mir ein Schachbrettmuster aus 0 und 1 als Matrix mit 28 Zeilen und Spalten.",
        "Hier ist die Matrix:\n\n" + _grid([(r + c) % 2 for c in range(28)] for r in range(28))),
    "switch": (
        "Faça um switch em C com um case para cada código de 1 a 60, todos por implementar.",
        _code("c", "switch (codigo) {",
              _copies('case @:\n    puts("por implementar");\n    break;', 60), "}")),
    "null series": (
        "Bir yılın her günü için null içeren bir JSON dizisi yaz, anahtarı \"ölçümler\" olsun.",
        json.dumps({"ölçümler": [None] * 365}, ensure_ascii=False)),
    "stocktake": (
        "Zrób tabelę do inwentaryzacji: nagłówek i czterdzieści pustych wierszy.",
        _table("Nazwa,Ilość,Jednostka,Cena,Wartość,Uwagi", [["   "] * 6] * 40)),
    "DMX channels": (
        "Viết tệp YAML cho 64 kênh đèn, kênh nào cũng tắt và có độ sáng bằng 0.",
        _code("yaml", _copies("- kênh: @\n  trạng_thái: tắt\n  độ_sáng: 0", 64))),
}

# fmt: on

RIGHT_ANSWERS = [
    RightAnswer(name, *pair)
    for name, pair in (_ENGLISH_PROSE | _ENGLISH | _FOREIGN_PROSE | _FOREIGN).items()
]
