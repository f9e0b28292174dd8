import json
import os
import stat

import pytest

import agilerl
from agilerl.plugin_api import without_secrets
from support import Counter, quick

SECRET = "Zq81madeUp0x"
SECRETS = [
    *({name: SECRET} for name in ("DB_PASS", "clientsecret", "X-Api-Key", "licenceKey", "key")),
    *({name: SECRET} for name in ("HF_TOKEN", "Cookie", "connection_string", "sshPassphrase")),
    *({name: [SECRET]} for name in ("tokens", "token_prod", "ssh_keys", "conn_str")),
    {"auth": ["ann", SECRET]},
    {"store": f"postgresql://ann:{SECRET}@localhost:5432/db"},
    {"store": f"redis://:p@{SECRET}@localhost"},
    {"store": f"Server=localhost;Uid=ann;Pwd={SECRET};"},
    {"url": f"https://example.invalid/feed?page=2&apikey={SECRET}"},
    {"headers": [["Authorization", SECRET]]},
    {"header": f"Authorization: Bearer {SECRET}"},
    {"arguments": ["--fast", "--password", SECRET, "--level", "3"]},
    {"command": f"simulator --token {SECRET} --level 3"},
    {"variables": [{"name": "SIM_TOKEN", "value": SECRET}, f"SIM_KEY={SECRET}"]},
    {"options": json.dumps({"token": SECRET})},
    {"note": f"hf_{SECRET}{SECRET}"},
    {"owner": f"{SECRET}@example.invalid"},
]
PLAIN = {
    "name": "ALE/Pong-v5",
    "entrypoint": "maze.envs:Maze",
    "url": "https://example.invalid:8080/a?page=2",
    "max_output_tokens": 64,
    "eos_token": "</s>",
    "importance_sampling_level": "token",
    "image_key": "pixels",
    "door_key": 3,
    "max_tokens": 4096,
    "keys": ["a", "b"],
    "use_auth": True,
    "author": "the team",
    "text": "The key: add 2 and 2. user: hello. a@b is a product.",
}


@pytest.mark.parametrize("settings", SECRETS)
def test_a_secret_is_hidden_by_its_name_or_its_form(settings):
    assert SECRET not in json.dumps(without_secrets({"config": settings}))


def test_other_settings_are_shown():
    assert without_secrets(PLAIN) == PLAIN


def test_the_home_folder_is_not_named(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert without_secrets(["/home/ann/maps", "/home/anna", "x"]) == ["~/maps", "/home/anna", "x"]


@pytest.mark.skipif(os.name != "posix", reason="it reads file modes")
def test_only_private_files_hold_a_secret_and_the_run_resumes_with_it():
    given = []

    def task(**config):
        given.append(config)
        return Counter()

    config = {key: value for settings in SECRETS for key, value in settings.items()}
    run = quick("DQN", task, 10, {"environment.config": config})
    agilerl.resume(run.out, steps=20, task=task, progress=False)
    assert given[-1] == config
    files = [path for path in run.out.rglob("*") if path.is_file()]
    holders = {
        p.name: stat.S_IMODE(p.stat().st_mode) for p in files if SECRET.encode() in p.read_bytes()
    }
    assert holders == {"config.yaml": 0o600, "schedule.yaml": 0o600}
    assert stat.S_IMODE((run.out / "checkpoints").stat().st_mode) == 0o700
