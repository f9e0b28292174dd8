"""Chat templates with the habits of real ones, and a tokenizer that merges across words."""

import functools

import numpy as np
import tokenizers
import transformers

MARKS = ["<pad>", "<s>", "</s>", "<|end|>", "<|done|>", "<|call|>", "<|final|>", "<box>", "</box>"]
MARKS += [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
_TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>\n{% endif %}"
_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
)
_THOUGHT = "<think>{{ m.reasoning_content or '' }}</think>"


def template(body, end="<|end|>{{ '\n' }}", cue="<|assistant|>", before=_TOOLS, after=""):
    return (
        f"{before}{{% for m in messages %}}<|{{{{ m.role }}}}|>{body}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{cue}{{% else %}}{after}{{% endif %}}"
    )


def _said(last, earlier=""):
    """What only the assistant's last message has, and what only its others have."""
    choice = f"{{% if loop.last %}}{last}{{% else %}}{earlier}{{% endif %}}"
    return f"{{% if m.role == 'assistant' %}}{choice}{{% endif %}}"


_TEXT = "{{ m.content or '' }}"
_ANSWER = "{{ m.content.split('</think>')[-1] }}"
_ANY_THOUGHT = f"{{% if m.reasoning_content %}}{_THOUGHT}{{% endif %}}"
TEMPLATES = {
    "keeps all": template(_ANY_THOUGHT + _TEXT + _CALLS),
    "thinks last": template(_said(_THOUGHT) + _TEXT + _CALLS),
    "ends the text": template(_ANY_THOUGHT + _TEXT + _CALLS, after="</s>"),
    "ends the last apart": template(
        _ANY_THOUGHT + _TEXT + _CALLS,
        end="{% if m.tool_calls %}<|call|>{% elif m.role == 'assistant' and loop.last %}<|done|>"
        "{% else %}<|end|>{% endif %}",
    ),
    "always cues": template(_ANY_THOUGHT + _TEXT + _CALLS, after="<|assistant|>"),
    "has no end": template(_ANY_THOUGHT + _TEXT + _CALLS, end=""),
    "text only": template("{{ m.content }}", before=""),
    "trims": template("{{ m.content | trim }}"),
    "drops thinking": template(_ANSWER),
    "opens thinking": template(_ANSWER, cue="<|assistant|><think>{{ '\n' }}"),
    "closes thinking": template(
        _said("</think>", "</think>") + _ANSWER, cue="<|assistant|></think>"
    ),
    "has a switch": template(_TEXT, before="{% if brief %}<|system|>Be brief.<|end|>{% endif %}"),
    "has a channel": template(_said("<|final|>", "<|final|>") + _TEXT),
    "adds to text": template(
        "{{ '' + m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name + '(' + c.function.arguments + ')' }}{% endfor %}"
    ),
    "writes one call": template(
        _TEXT + "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %}"
    ),
    "moves the system": (
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}<|assistant|>{% elif m.role == 'assistant' %}{{ m.content }}</s>"
        "{% endif %}{% endfor %}"
    ),
}
WORDS = ["rain", "in", "Oslo", "the", "sun", "is", "out", "café", "42", "{x}", "it's", "\n", "☂"]


@functools.cache
def _core(spaced):
    """With `spaced` it is of Llama 2's kind, which puts a space before a text."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = [*map(chr, range(32, 127)), *"\né☂"]
    if spaced:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    else:
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=MARKS, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([" ".join(WORDS[:7])] * 2, trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    return core


@functools.cache
def tokenizer(template="keeps all", spaced=False):
    marks = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_core(spaced), chat_template=TEMPLATES.get(template), **marks
    )


def model(words):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_hidden_layers=1, eos_token_id=2, initializer_range=0.2, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


user, assistant = functools.partial(say, "user"), functools.partial(say, "assistant")


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def sequences(ids, mask):
    """The tokens and marks of each sequence in one row of a batch."""
    marks = np.append(0, mask)
    marks = marks[: np.flatnonzero(marks > 0).max() + 1]
    starts = np.flatnonzero(marks < 0)
    pairs = np.split(np.asarray(ids)[: len(marks)], starts), np.split(marks > 0, starts)
    return list(zip(*pairs, strict=True))


def shown(words, ids, mask):
    """Each sequence as text, with what is learned «thus»."""
    texts = []
    for tokens, learned in sequences(ids, mask):
        pieces = map(words.decode, np.split(tokens, np.flatnonzero(np.diff(learned)) + 1))
        texts.append("".join(f"«{text}»" if i % 2 else text for i, text in enumerate(pieces)))
    return texts
