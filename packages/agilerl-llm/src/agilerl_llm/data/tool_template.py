"""What a chat template writes for tools, and the part that is added to one which lacks them."""

import copy
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from agilerl_llm.data.chat_template import CALL_ID, ChatTemplate
from agilerl_llm.data.messages import Message, TemplateOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_log = logging.getLogger("agilerl")
ASKED, RESULT, NAME, _LISTED = "probe_question", "probe_result", "probe_tool", "probe_purpose"
KEYS, TEXTS = ("alpha_key", "omega_key"), ("first_text", "second_text")
_SCHEMA = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": _LISTED,
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string", "description": "A value."} for key in KEYS},
            "required": list(KEYS),
        },
    },
}

# What a template gets in front if it lacks a part of tool use. It is Hermes's format.
_WRITES_CALLS = r"""
{%- set rewritten = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set turn = namespace(text=message.content or '') -%}
  {%- for call in message.tool_calls or [] -%}
    {%- set turn.text = turn.text ~ ('\n' if turn.text else '') ~ '<tool_call>\n'
        ~ {'name': call.function.name, 'arguments': call.function.arguments} | tojson
        ~ '\n</tool_call>' -%}
  {%- endfor -%}
  {%- if message.role == 'tool' -%}
    {%- set text = '<tool_response>\n' ~ turn.text ~ '\n</tool_response>' -%}
    {%- if loop.previtem is defined and loop.previtem.role == 'tool' -%}
      {%- set text = rewritten.messages[-1].content ~ '\n' ~ text -%}
      {%- set rewritten.messages = rewritten.messages[:-1] -%}
    {%- endif -%}
    {%- set message = {'role': 'user', 'content': text} -%}
  {%- elif message.tool_calls -%}
    {%- set message = {'role': message.role, 'content': turn.text} -%}
  {%- endif -%}
  {%- set rewritten.messages = rewritten.messages + [message] -%}
{%- endfor -%}
{%- set messages = rewritten.messages -%}
{%- set how_to_call = '\nTo call one, write:\n<tool_call>\n'
    ~ '{"name": NAME, "arguments": {KEY: VALUE}}\n</tool_call>' -%}
"""
_LISTS_TOOLS = r"""
{%- if tools -%}
  {%- set listing = 'You have these tools:\n'
      ~ tools | map(attribute='function') | map('tojson') | join('\n')
      ~ how_to_call | default('') -%}
  {%- set messages = [{'role': messages[0].role, 'content': listing ~ '\n\n' ~ messages[0].content}]
      + messages[1:] -%}
  {%- set tools = none -%}
{%- endif -%}
"""


def call_of(arguments: Mapping[str, object], name: str = NAME) -> Message:
    return {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def rendered(template: ChatTemplate, options: TemplateOptions, *after: Message, **how: bool) -> str:
    """A question with a tool at hand, and these messages. Empty if they are refused."""
    messages = template.adapt_messages([{"role": "user", "content": ASKED}, *after])
    return template.attempt(messages, options | {"tools": [_SCHEMA]}, **how)


def with_tool_support(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """It, or a copy whose chat template also lists tools and writes calls and their results."""
    template = ChatTemplate(tokenizer)
    template.require()
    result = {"role": "tool", "name": NAME, "tool_call_id": CALL_ID, "content": RESULT}
    text = rendered(template, {}, calling(call_of({KEYS[0]: TEXTS[0]})), result)
    writes_calls = TEXTS[0] in text and RESULT in text
    if writes_calls and _LISTED in text:
        return tokenizer
    if not writes_calls:
        _log.warning(
            "The model's chat template has no tool calls, so it gets <tool_call> tags with JSON, "
            "which the export keeps. A model that does not know them needs SFT on some calls first."
        )
    extended = copy.copy(tokenizer)
    own = tokenizer.get_chat_template(tools=[_SCHEMA])
    extended.chat_template = (_WRITES_CALLS * (not writes_calls) + _LISTS_TOOLS).lstrip() + own
    return extended
