"""An agent in the formats of other libraries: a peft adapter, or a merged model."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from pathlib import Path

from transformers import GenerationConfig

from agilerl.plugin_api import UsageError, write_atomically
from agilerl_llm.algorithms.processor import TextProcessor
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.messages import Message, Messages, TemplateOptions, text_of
from agilerl_llm.model.backbone import Backbone
from agilerl_llm.model.lora import Lora, merge_lora
from agilerl_llm.model.networks import Adapter
from agilerl_llm.model.origin import for_peft
from agilerl_llm.model.peft import peft_config_of, save_adapter

_MARK = "\ue000question\ue000"
_PLAIN = "{{ messages | map(attribute='content') | join('\\n') }}"
_QUESTION = "messages[0].content"


def save_peft_folder(
    folder: Path,
    backbone: Backbone,
    adapter: Adapter,
    processor: TextProcessor,
    generation: GenerationConfig,
) -> None:
    """With the generation settings and the chat template under which the agent was scored."""
    config = peft_config_of(backbone.model, adapter.lora, adapter.dropout)
    config.base_model_name_or_path = for_peft(backbone.name)
    config.revision = backbone.origin.settings.get("revision")
    # peft and vLLM skip names that they do not know, and know different ones.
    save_adapter(folder, adapter.lora, config, str, backbone.origin.checkpoint_name)
    write_atomically(folder / "generation_config.json", generation.to_json_string().encode())
    jinja = processor.settings["chat_template"]
    if processor.wraps_prompts:
        jinja = None
        with contextlib.suppress(UsageError):  # an agent can be saved without its tokenizer
            jinja = _serving_template(processor.format(), processor.default_options)
    if jinja := jinja.get("default") if isinstance(jinja, dict) else jinja:
        write_atomically(folder / "chat_template.jinja", jinja.encode())


def save_merged_model(
    folder: Path,
    backbone: Backbone,
    lora: Lora,
    processor: TextProcessor,
    generation: Callable[[Iterable[int]], GenerationConfig],
) -> None:
    """`generation` takes the tokens that end a turn."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty. Choose another folder.")
    model, end_tokens = merge_lora(backbone.whole_model(), lora), processor.end_tokens
    if processor.has_tokenizer or processor.wraps_prompts:
        end_tokens = ChatFormat(processor.tokenizer, None, False).ends
        tokenizer = copy.copy(processor.tokenizer)
        tokenizer.chat_template = _serving_template(processor.format(), processor.default_options)
        tokenizer.save_pretrained(folder)
    model.generation_config = generation(end_tokens)
    model.save_pretrained(folder, save_original_format=backbone.has_original_names)


def _serving_template(format: ChatFormat, defaults: TemplateOptions) -> str | dict[str, str] | None:
    """A chat template with which other programs format prompts as training did.

    It is the model's own, after the `template` is put around a first message of the user and
    the default options are filled in.
    """
    tokenizer = format.tokenizer
    if not format.template and not defaults:
        return tokenizer.chat_template
    jinja, messages = tokenizer.chat_template, format.prompt_messages(_MARK, None, {})
    if not format.chat and format.template:
        start = format.prompt("a").tokens[0] == tokenizer.bos_token_id
        return _wrapping(messages, "") + "{{ bos_token }}" * bool(start) + _PLAIN
    begun = text_of(messages.pop()) if messages[-1]["role"] == "assistant" else ""
    head = "".join(
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}"
        "{% endif %}\n"
        for name, value in defaults.items()
        if name.isidentifier()
    )
    head += _wrapping(messages, begun) if format.template else ""
    tail = "{{ begun if add_generation_prompt and begun is defined else '' }}" * bool(begun.strip())
    if isinstance(jinja, dict):
        return {name: head + source.removesuffix("\n") + tail for name, source in jinja.items()}
    return head + jinja.removesuffix("\n") + tail


def _wrapping(messages: Messages, begun: str) -> str:
    """A conversation that already begins as the template does is left alone."""
    pieces = text_of(messages[0]).split(_MARK)
    first, last = pieces[0], pieces[-1]
    wanted = f"messages[0].role == 'user' and {_QUESTION} is string"
    if messages[0]["role"] == "user" and (first or last):
        wanted += f" and not ({_QUESTION}.startswith({first!r}) and {_QUESTION}.endswith({last!r}))"
    filled = ", ".join(_message(message) for message in messages)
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
