"""With transformers alone, a merged model and an adapter answer as the champion does."""

import random
from pathlib import Path

import peft
import pytest
import transformers

import agilerl
import language
from agilerl.algorithms import GRPO, SFT
from language import CHAT, END, gym, saved_model, shaken

TURN = language.SPECIAL.index("<system>")
TOOLS = [{"type": "function", "function": {"name": "add"}}]
WITH_OPTIONS = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ mood or '' }}" + CHAT
)


def user(text):
    return {"role": "user", "content": text}


def asked(words, messages, **options):
    return words.apply_chat_template(messages, add_generation_prompt=True, **options)


def answer(model, words, question):
    inputs = asked(words, [user(question)], return_tensors="pt")
    *said, last = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
    return words.decode(said if last in model.generation_config.eos_token_id else [*said, last])


def both(saved):
    """The merged model and the adapter, each with its tokenizer."""
    agilerl.export(saved, merged="merged")
    load, words = transformers.AutoModelForCausalLM, transformers.AutoTokenizer
    yield load.from_pretrained("merged"), words.from_pretrained("merged")
    folder, base, words = (
        Path(saved, "adapter"),
        load.from_pretrained("tiny"),
        words.from_pretrained("tiny"),
    )
    base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    words.chat_template = (folder / "chat_template.jinja").read_text()
    yield peft.PeftModel.from_pretrained(base, folder), words


def test_all_stop_at_the_token_that_ends_a_turn():
    folder = saved_model(chat_template=CHAT.replace("<end>", "<system>"))
    rows = [{"prompt": f"say {n}", "target": "ok"} for n in range(12)]
    settings = {"lr": 2e-2, "max_output_tokens": 9}
    options = {"population": 1, "steps": 200, "hyperparameters": settings, "progress": False}
    run = agilerl.train("SFT", rows, model=folder, seed=0, **options)
    assert run.best.act("say 3") == agilerl.load(run.out).act("say 3") == "ok"
    for model, words in both(run.out / "best"):
        assert model.generation_config.eos_token_id == [END, TURN]
        assert answer(model, words, "say 3") == "ok"


def test_all_decode_as_scoring_did_and_not_as_the_base_model_would():
    own = transformers.GenerationConfig(do_sample=True, temperature=5.0, no_repeat_ngram_size=1)
    own.update(eos_token_id=END, suppress_tokens=[2, 0])
    own.save_pretrained(saved_model())
    settings = {"repetition_penalty": 1.3, "min_output_tokens": 7, "max_output_tokens": 12}
    member = shaken(GRPO(model_name="tiny", **settings), size=0.02)
    env = gym(
        GRPO, conversation_template=[{"role": "system", "content": "add"}, user("{question}")]
    )
    member.get_action(env.reset())
    member.save_checkpoint("saved")
    for model, words in both("saved"):
        for question in ("1+2=?", "33"):
            inputs = asked(words, [user(question)], return_tensors="pt")
            said = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
            assert env.format.decode(said) == member.act(question)


def test_an_end_token_set_on_a_model_object_is_stored():
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model())
    model.generation_config.eos_token_id = [END, 20]
    SFT(actor_network=model).save_checkpoint("saved")
    agilerl.export("saved", merged="merged")
    assert transformers.GenerationConfig.from_pretrained("merged").eos_token_id == [END, 20]


@pytest.mark.parametrize("seed", range(8))
def test_the_exported_chat_template_includes_the_runs_template(seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(["a", " b", "'", '"', "\\", "\n", "%}", "{%", "é", "#}"], k=4))

    template = [{"role": "system", "content": text()}] * rng.randint(0, 1)
    template += [user(text()), {"role": "assistant", "content": text()}] * rng.randint(0, 1)
    template += [user(f"{text()}{{question}}{text()}")]
    template += [{"role": "assistant", "content": "it is"}] * rng.randint(0, 1)
    member = SFT(model_name=saved_model(chat_template=f"  {CHAT}\n"))
    env = gym(SFT, tokenizer=member.tokenizer, conversation_template=template, chat=seed % 4 > 0)
    member.learn(env.reset())
    member.export_merged("merged")
    words, prompt = transformers.AutoTokenizer.from_pretrained("merged"), env.format.prompt("4+{}")
    assert asked(words, [user("4+{}")], tokenize=False) == prompt.text
    assert member.tokenizer.chat_template == f"  {CHAT}\n"
    if prompt.messages:  # one who applies the template by hand does not get it twice
        by_hand = (asked(own, prompt.messages, tokenize=False) for own in (words, env.tokenizer))
        assert next(by_hand) == next(by_hand)


def test_what_every_row_told_the_chat_template_stays_the_default():
    rows = [
        row | {"tools": TOOLS, "chat_template_kwargs": {"mood": "calm", "row": i}}
        for i, row in enumerate(language.rows(8))
    ]
    options = {"population": 1, "steps": 4, "hyperparameters": {"max_output_tokens": 8}}
    model = saved_model(chat_template=WITH_OPTIONS)
    run = agilerl.train("SFT", rows, model=model, seed=0, progress=False, **options)
    agent = agilerl.load(run.out)
    told = agent.act("1", tools=TOOLS, chat_template_kwargs={"mood": "calm"})
    assert agent.act("1") == told != agent.act("1", tools=[], chat_template_kwargs={"mood": ""})
    for _, words in both(run.out / "best"):
        assert asked(words, [user("1")], tokenize=False).startswith("addcalm<user>1")
        assert asked(words, [user("1")], tokenize=False, mood="sad").startswith("addsad<user>1")
