"""Compare the tokens that SFT learns with `apply_chat_template`, under real models' templates,
and read back the tool calls that those write.

The templates are those that TRL ships. The tokenizer is SmolLM2's, with each template's own marks
added as special tokens.
"""

import argparse
import collections
import copy
import logging
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from agilerl_llm.compat.gyms import SFTGym
from agilerl_llm.data.chat_template import ChatTemplate
from agilerl_llm.data.messages import Message
from agilerl_llm.data.tool_calls import CallParser
from agilerl_llm.data.tool_template import with_tool_support

MARKS = re.compile(
    r"<[|\uff5c][^<>\s]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>"
)
TODAY = re.compile(r"strftime_now\([^)]*\)")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "get_weather", "description": "Today's.", "parameters": PARAMETERS}
CALL = {"name": "get_weather", "arguments": {"city": "Oslo"}}
HEARD = ("Be brief", "Question one", "Question two", "Drizzle")


def said(role: str, content: str | None, **fields: object) -> dict[str, object]:
    return {"role": role, "content": content, **fields}


ONE, TWO = said("user", "Question one?"), said("user", "Question two?")
FIRST, SECOND = said("assistant", "First reply."), said("assistant", "Second reply.")
ROWS: dict[str, tuple[dict[str, Any], list[list[str]]]] = {
    "one turn": ({"messages": [ONE, FIRST]}, [["First reply."]]),
    "two turns": (
        {"messages": [said("system", "Be brief."), ONE, FIRST, TWO, SECOND]},
        [["First reply."], ["Second reply."]],
    ),
    "reasoning": (
        {
            "messages": [
                *(ONE, FIRST | {"reasoning_content": "First thought."}),
                *(TWO, SECOND | {"reasoning_content": "Second thought."}),
            ]
        },
        [["First thought.", "First reply."], ["Second thought.", "Second reply."]],
    ),
    "inline reasoning": (
        {
            "messages": [
                *(ONE, said("assistant", "<think>\nFirst thought.\n</think>\n\nFirst reply.")),
                *(TWO, said("assistant", "<think>\nSecond thought.\n</think>\n\nSecond reply.")),
            ]
        },
        [["First thought.", "First reply."], ["Second thought.", "Second reply."]],
    ),
    "tools": (
        {
            "messages": [
                ONE,
                said(
                    "assistant",
                    None,
                    tool_calls=[{"id": "abcdefghi", "type": "function", "function": CALL}],
                ),
                said("tool", "Drizzle", tool_call_id="abcdefghi", name="get_weather"),
                *(FIRST, TWO, SECOND),
            ],
            "tools": [{"type": "function", "function": FUNCTION}],
        },
        [["get_weather", "Oslo"], ["First reply."], ["Second reply."]],
    ),
}
"""Each with what every turn of the assistant must teach."""


def outcome(tokenizer: Any, row: dict[str, Any], taught: list[list[str]]) -> str:
    try:
        batch = SFTGym([row], [row], tokenizer, chat=True).reset()
    except ValueError as error:
        return f"refused: {str(error).partition(': ')[2].partition('. ')[0][:110]}"
    tokens, marks = batch["input_ids"][0].numpy(), np.append(0, batch["action_mask"][0])
    runs = np.split(tokens, np.flatnonzero(np.diff(marks == 1)) + 1)[1::2]
    turns = [tokenizer.decode(run) for run in runs]
    if len(turns) != len(taught) or any(run[-1] not in tokenizer.all_special_ids for run in runs):
        return f"WRONG: the turns are {turns}"
    for turn, parts in zip(turns, taught, strict=True):
        if any(part not in turn for part in parts) or any(text in turn for text in HEARD):
            return f"WRONG: a turn is {turn!r}"
    sequences, count = np.split(tokens, np.flatnonzero(marks < 0)), len(row["messages"])
    last = tokenizer.decode(sequences[-1])
    if any(text in repr(row) and text not in last for text in HEARD):
        return f"WRONG: a message is missing from {last!r}"
    for sequence in sequences:
        own = sequence[:-1] if sequence[-1] == tokenizer.eos_token_id else sequence
        theirs = (templated(tokenizer, row, stop) for stop in range(2, count + 1))
        if not any(whole[: len(own)] == own.tolist() for whole in theirs):
            return "as the model is prompted, which the finished conversation is not"
    return "the template's tokens" + ", in several sequences" * (len(sequences) > 1)


def templated(tokenizer: Any, row: dict[str, Any], stop: int) -> list[int]:
    try:
        return tokenizer.apply_chat_template(
            row["messages"][:stop], tools=row.get("tools"), return_dict=False
        )
    except Exception:  # whatever a template makes of messages that it was not written for
        return []


CALLS: list[list[Message]] = [
    [CALL],
    [{"name": "get_weather", "arguments": {"city": "12", "days": 3, "units": ["C", "mm"]}}],
    [{"name": "get_weather", "arguments": {"city": 'St. John\'s, "NL" (x=1)\nCanada', "on": True}}],
    [{"name": "get_time", "arguments": {}}],
    [CALL, {"name": "get_time", "arguments": {"hour": 1.5}}],
]


def read_back(tokenizer: PreTrainedTokenizerBase) -> str:
    extended = with_tool_support(tokenizer)
    template, properties = ChatTemplate(extended), {"get_weather": {"city": {"type": "string"}}}
    ends = list(map(template.spelling, template.ends))
    try:
        parser = CallParser(template, {}, ends)
    except ValueError:
        return "refused"
    for calls in CALLS:
        listed = [{"id": "abcdefghi", "type": "function", "function": call} for call in calls]
        if not (turn := parser.written(*listed)) or calls[-1]["name"] not in turn:
            continue  # it takes one call at a time
        message, is_malformed = parser.parse(turn, properties)
        if is_malformed and re.search(r"=(['\"])St. John's, \"", turn):
            continue  # the template does not escape its own quotes
        found = message.get("tool_calls", [])
        if [call["function"] for call in found] != calls:
            return f"WRONG: {turn!r} gave {found}"
    if "tool_calls" in parser.parse("It is (x=1) in {Oslo}, or [so].", properties)[0]:
        return "WRONG: plain text is a call"
    return "read back" + " in the added format" * (
        "<tool_call>" not in tokenizer.chat_template and "<tool_call>" in extended.chat_template
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has TRL")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    code = "import importlib.util; print(importlib.util.find_spec('trl').origin)"
    origin = subprocess.check_output([arguments.peer, "-c", code], text=True).strip()
    files = sorted(Path(origin).with_name("chat_templates").glob("*.jinja"))
    logging.getLogger("agilerl").setLevel(logging.ERROR)
    plain, found = AutoTokenizer.from_pretrained(arguments.tokenizer), collections.defaultdict(list)
    for file in (file for file in files if not file.stem.endswith("_training")):
        tokenizer, source = copy.deepcopy(plain), file.read_text(encoding="utf-8")
        marks = sorted({"<|im_start|>", *MARKS.findall(source)})
        special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": marks}
        tokenizer.add_special_tokens(special)
        tokenizer.chat_template = TODAY.sub("'2025-01-01'", source)
        found["calls", read_back(tokenizer)].append(file.stem)
        for name, (row, taught) in ROWS.items():
            found[name, outcome(tokenizer, row, taught)].append(file.stem)
    for (name, result), templates in sorted(found.items()):
        print(f"{name}: {result} ({len(templates)})\n    {' '.join(templates)}")
    return not found or any(result.startswith("WRONG") for _, result in found)


if __name__ == "__main__":
    sys.exit(main())
