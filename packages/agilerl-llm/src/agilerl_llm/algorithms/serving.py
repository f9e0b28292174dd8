"""A chat template with which other programs put questions as training did."""

from agilerl_llm.data.chat import Chat
from agilerl_llm.data.messages import Message, Messages, Options, text_of

_MARK = "\ue000question\ue000"
_PLAIN = "{{ messages | map(attribute='content') | join('\\n') }}"
_QUESTION = "messages[0].content"


def serving_template(chat: Chat, usual: Options) -> str | dict[str, str] | None:
    """The model's own, after the `template` is put around a first message of the user and the
    `usual` options are filled in.
    """
    words = chat.tokenizer
    if not chat.template and not usual:
        return words.chat_template
    own, asked = words.chat_template, chat._asked(_MARK, None, {})
    if not chat.chat and chat.template:
        start = chat.prompt("a").tokens[0] == words.bos_token_id
        return _wrapping(asked, "") + "{{ bos_token }}" * bool(start) + _PLAIN
    begun = text_of(asked.pop()) if asked[-1]["role"] == "assistant" else ""
    head = "".join(
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}"
        "{% endif %}\n"
        for name, value in usual.items()
        if name.isidentifier()
    )
    head += _wrapping(asked, begun) if chat.template else ""
    tail = "{{ begun if add_generation_prompt and begun is defined else '' }}" * bool(begun.strip())
    if isinstance(own, dict):
        return {name: head + source.removesuffix("\n") + tail for name, source in own.items()}
    return head + own.removesuffix("\n") + tail


def _wrapping(asked: Messages, begun: str) -> str:
    """A conversation that already begins as the template does is left alone."""
    pieces = text_of(asked[0]).split(_MARK)
    first, last = pieces[0], pieces[-1]
    wanted = f"messages[0].role == 'user' and {_QUESTION} is string"
    if asked[0]["role"] == "user" and (first or last):
        wanted += f" and not ({_QUESTION}.startswith({first!r}) and {_QUESTION}.endswith({last!r}))"
    filled = ", ".join(_message(message) for message in asked)
    return (
        f"{{% if {wanted} %}}"
        f"{{% if messages | length == 1 %}}{{% set begun = {_text(begun)} %}}{{% endif %}}"
        f"{{% set messages = [{filled}] + messages[1:] %}}{{% endif %}}\n"
    )


def _message(message: Message) -> str:
    values = {k: _text(v) if isinstance(v, str) else repr(v) for k, v in message.items()}
    return "{" + ", ".join(f"{key!r}: {value}" for key, value in values.items()) + "}"


def _text(text: str) -> str:
    return f" ~ {_QUESTION} ~ ".join(map(repr, text.split(_MARK)))
