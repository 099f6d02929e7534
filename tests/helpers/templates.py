"""Small chat templates, one for each way in which models write calls and reasoning."""

_EACH = "{% for k, v in c.arguments.items() %}"
_RAW = "{{ v if v is string else v | tojson }}"
_GEMMA = (
    '{% macro g(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, w in v.items() %}{{ k }}:{{ g(w) }}"
    "{{ ',' if not loop.last }}{% endfor %}}{% elif v is iterable %}["
    "{% for w in v %}{{ g(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# What stands before the calls, one call, what stands between two, and what after the last.
CALLS = {
    "json in tags": ("", "<call>\\n{{ c | tojson }}\\n</call>", "\\n", ""),
    "json list with ids": (
        "[CALLS][",
        '{"tool": "{{ c.name }}", "with": {{ c.arguments | tojson(indent=2) }}, "id": "{{ id }}"}',
        ", ",
        "]",
    ),
    "name, id, json": ("", "[CALL]{{c.name}}[ID_OF]{{id}}[ARGS]{{c.arguments|tojson}}", "", ""),
    "numbered": (
        "<|calls|>",
        "<|call|>functions.{{ c.name }}:{{ loop.index0 }}<|args|>{{ c.arguments|tojson }}<|done|>",
        "",
        "<|all_done|>",
    ),
    "fenced": ("<|calls|>", "{{c.name}}\\n```json\\n{{c.arguments|tojson}}\\n```", "<|and|>", ""),
    "python": (
        "<|calls|>[",
        "{{ c.name }}(" + _EACH + "{{ k }}={{ ([v] | string)[1:-1] }}"
        "{{ ', ' if not loop.last }}{% endfor %})",
        ", ",
        "]<|all_done|>",
    ),
    "own quotes": ("", "<|call>call:{{ c.name }}{{ g(c.arguments) }}<call|>", "", ""),
    "xml on lines": (
        "",
        "<call>\\n<function={{ c.name }}>\\n" + _EACH + "<parameter={{ k }}>\\n" + _RAW
        + "\\n</parameter>\\n{% endfor %}</function>\\n</call>",
        "\\n",
        "",
    ),
    "keys and values": (
        "",
        "<call>{{ c.name }}" + _EACH + "<key>{{ k }}</key><value>" + _RAW
        + "</value>{% endfor %}</call>",
        "",
        "",
    ),
    "xml with hints": (
        "<calls>\\n",
        '<invoke name="{{ c.name }}">' + _EACH
        + '<p name="{{ k }}" string="{{ (v is string) | tojson }}">' + _RAW
        + "</p>{% endfor %}</invoke>",
        "\\n",
        "\\n</calls>",
    ),
}  # fmt: skip


def template(calls="json in tags", think=("<mull>", "</mull>"), answer=("", ""), prompt_end=""):
    before, call, gap, after = (part.replace("\\n", "{{ '\\n' }}") for part in CALLS[calls])
    return (
        _GEMMA + "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.reasoning_content %}}{think[0]}{{{{ m.reasoning_content }}}}{think[1]}"
        f"{{% endif %}}{{% if m.role == 'assistant' and m.content %}}{answer[0]}"
        f"{{{{ m.content }}}}{answer[1]}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% if m.tool_calls %}}{before}{{% for t in m.tool_calls %}}"
        f"{{% set c, id = t.function, t.id %}}{call}{{% if not loop.last %}}{gap}{{% endif %}}"
        f"{{% endfor %}}{after}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt_end}{{% endif %}}"
    )


# The function is named before the channel, and the reasoning has a field of another name.
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
    " to=functions.{{ c.name }}<|channel|>commentary json<|message|>{{ c.arguments | tojson }}"
    "<|call|>{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|return|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
HARMONY_CONTROLS = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>", "<|call|>")


def call(name, arguments, identifier="abcdefghi"):
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}
