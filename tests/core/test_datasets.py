import json
import sys
import warnings
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces

from agilerl.components import ReplayBuffer
from agilerl.data.datasets import dataset as _dataset
from agilerl.data.datasets import read_dataset
from agilerl.errors import MissingPluginError, UsageError
from support import assert_same

LINE, THREE = spaces.Box(0, 99, (1,)), spaces.Discrete(3, start=-1)
IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
NESTED = spaces.Dict(image=IMAGE, parts=spaces.Tuple([spaces.Discrete(99), LINE]))


def table(**changes):
    """Three episodes: one terminates, one times out, and one is unfinished."""
    fields = {
        "observations": np.array([[0], [1], [10], [11], [12], [20], [21]], np.float32),
        "actions": np.array([-1, 0, 1, -1, 0, 1, -1]),
        "rewards": np.array([1, 2, 4, 8, 16, 32, 64], np.float32),
        "terminals": np.arange(7) == 1,
        "timeouts": np.arange(7) == 4,
    }
    return {name: value for name, value in (fields | changes).items() if value is not None}


def changed(name, row, value):
    column = table()[name].astype(float)
    column[row] = value
    return table(**{name: column})


def nested(times):
    times = np.ravel(times)
    images = np.broadcast_to(times[:, None, None, None], (len(times), 32, 32, 3))
    return {"image": images.astype(np.uint8), "parts": (times.astype(int), times[:, None])}


def filled(dataset):
    memory = ReplayBuffer(len(dataset))
    dataset.fill(memory)
    return memory


def windows(dataset, n_step=1):
    """Each as (obs, reward, next_obs, discount), with gamma 1."""
    rows = torch.arange(len(dataset))
    batch = filled(dataset).windows(rows, torch.tensor(n_step), torch.tensor(1.0))
    columns = (batch[name].tolist() for name in ("obs", "reward", "next_obs", "discount"))
    return list(zip(*columns, strict=True))


def read(source, observation_space=LINE, action_space=THREE):
    return read_dataset(source, observation_space, action_space)


def save(path, fields):
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez_compressed(file, **fields)
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(fields)
    return path


def test_without_next_observations_rows_with_an_unknown_outcome_only_serve_as_one():
    dataset = read(table())
    assert windows(dataset) == [
        (0, 1, 1, 1),
        (1, 2, 1, 0),
        (10, 4, 11, 1),
        (11, 8, 12, 1),
        (20, 32, 21, 1),
    ]
    assert windows(dataset, 9)[::2] == [(0, 3, 1, 0), (10, 12, 12, 1), (20, 32, 21, 1)]
    assert filled(dataset).columns["action"].tolist() == [-1, 0, 1, -1, 1]
    assert dataset.returns == [3, 28]


def test_one_more_observation_completes_the_last_row():
    dataset = read(table(observations=[0, 1, 10, 11, 12, 20, 21, 22]))
    assert windows(dataset, 9)[-2:] == [(20, 96, 22, 1), (21, 64, 22, 1)]


@pytest.mark.parametrize("flagged", [True, False])
def test_with_next_observations_every_row_is_kept_and_ends_need_no_flag(flagged):
    fields = table(next_observations=table()["observations"] + 1)
    dataset = read(fields if flagged else fields | {"timeouts": np.zeros(7)})
    assert [window[1:] for window in windows(dataset, 9)] == [
        *[(3, 2, 0), (2, 2, 0)],
        *[(28, 13, 1), (24, 13, 1), (16, 13, 1)],
        *[(96, 22, 1), (64, 22, 1)],
    ]
    assert dataset.returns == ([3, 28] if flagged else [3])


def test_a_row_with_both_flags_is_terminal():
    assert windows(read(table(terminals=np.arange(7) == 4)))[4] == (12, 16, 12, 0)


def test_links_survive_chunks_and_a_buffer_that_is_in_use(monkeypatch):
    whole = read(table())
    monkeypatch.setattr(_dataset, "_CHUNK_BYTES", 1)
    dataset, memory = read(table()), ReplayBuffer(10)
    assert dataset.fingerprint == whole.fingerprint
    for _ in range(2):
        dataset.fill(memory)
    assert memory.state_dict()["successor"].tolist() == [1, -1, 3, -1, -1, 6, -1, 8, -1, -1]
    with pytest.raises(UsageError, match=r"5 transitions.*only 4"):
        dataset.fill(ReplayBuffer(4))


def test_the_fingerprint_follows_the_content():
    edits = [("observations", 4, 13), ("actions", 0, 1), ("rewards", 0, 0), ("terminals", 0, 1)]
    tables = [table(), *(changed(*edit) for edit in edits)]
    assert len({read(fields).fingerprint for fields in tables}) == 5


def renamed(*names):
    return dict(zip(names, table().values(), strict=True))


ENDS = np.isin(np.arange(7), [1, 4])
AS_SAVED = {
    "capitals": {name.upper(): value for name, value in table().items()},
    "columns": {name: value.reshape(7, 1) for name, value in table().items()},
    "one environment": {name: value[:, None] for name, value in table().items()},
    "float64": {name: value.astype(">f8") for name, value in table().items()},
    "int8": {name: value.astype(np.int8) for name, value in table().items()},
    "singular": renamed("Obs", "action", "reward", "terminated", "truncated"),
    "gymnasium": renamed("observation", "actions", "rewards", "terminations", "truncations"),
    "dones are terminals": renamed("states", "actions", "rewards", "dones", "time_outs"),
    "dones hold timeouts": table(terminals=None, dones=ENDS),
    "dones give timeouts": table(timeouts=None, done=ENDS),
    "dones repeat": table(dones=ENDS),
    "other keys": table(**{"infos/qpos": np.zeros(3), "version": 2}, states=np.ones(7)),
}


@pytest.mark.parametrize("suffix", [".NPZ", ".h5", ".HDF5"])
@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them_read_as_the_clean_one(form, suffix, tmp_path):
    dataset, clean = read(str(save(tmp_path / f"steps{suffix}", AS_SAVED[form]))), read(table())
    assert (dataset.fingerprint, dataset.returns) == (clean.fingerprint, clean.returns)
    assert_same(filled(dataset).state_dict(), filled(clean).state_dict())


def test_open_files_lists_and_tensors(tmp_path):
    h5py = pytest.importorskip("h5py")
    with (
        np.load(save(tmp_path / "a.npz", table(infos=np.array([{}])))) as archive,
        h5py.File(save(tmp_path / "a.h5", table())) as file,
    ):
        lists = {name: value.tolist() for name, value in table().items()}
        tensors = {name: torch.tensor(value) for name, value in table().items()}
        for source in (archive, file, lists, tensors):
            assert read(source).fingerprint == read(table()).fingerprint
        assert len(archive["rewards"]) == len(file["rewards"]) == 7
    for closed in (archive, file):
        with pytest.raises(UsageError, match="closed"):
            read(closed)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_nested_observations(suffix, tmp_path):
    obs = nested(table()["observations"])
    dataset = read(table(observations=obs), NESTED)
    rows = filled(dataset).rows(np.arange(5))
    assert rows['next_obs["image"]'][:, 0, 0, 0].tolist() == [1, 1, 11, 12, 21]
    assert rows['obs["parts", 0]'].tolist() == [0, 1, 10, 11, 20]
    leaves = ('obs["image"]', 'obs["parts", 0]', 'obs["parts", 1]')
    assert [rows[name].dtype for name in leaves] == [torch.uint8, torch.int64, torch.float32]
    names = ("obs/Image", "obs/parts/0", "obs/parts/_index_1")
    flat = dict(zip(names, (obs["image"].astype(float), *obs["parts"]), strict=True))
    path = save(tmp_path / f"a{suffix}", table(observations=None, **flat))
    assert read(path, NESTED).fingerprint == dataset.fingerprint
    with pytest.raises(UsageError, match=r"needs .*`observations/parts/1`, but the data has"):
        read(table(observations={"image": obs["image"]}), NESTED)


def test_images_follow_a_space_with_channels_first_and_must_be_bytes():
    images = np.random.default_rng(0).integers(256, size=(7, 4, 5, 3))
    space = spaces.Box(0, 255, (3, 4, 5), np.uint8)
    stored = filled(read(table(observations=images), space)).columns["obs"]
    assert stored[0, 2].tolist() == images[0, :, :, 2].tolist()
    for wrong, message in ((images / 255, "not a whole number"), (images + 256, "outside")):
        with pytest.raises(UsageError, match=f"Row 0 .*{message}"):
            read(table(observations=wrong), space)


def test_box_actions_are_clipped_if_rounding_took_them_out_and_refused_if_more_did():
    space, actions = spaces.Box(0, 2, (2,)), np.tile([2.001, 0.5], (7, 1))
    memory = filled(read(table(actions=actions), LINE, space))
    assert_same(memory.columns["action"], torch.tensor([[2, 0.5]] * 5))
    actions[3, 1] = -0.5
    with pytest.raises(UsageError, match=r"Row 3 of `actions` holds -0\.5, which lies outside"):
        read(table(actions=actions), LINE, space)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(2)])
def test_each_part_of_an_action_has_its_own_range(space):
    actions = np.ones((7, 2))
    assert filled(read(table(actions=actions), LINE, space)).columns["action"].dtype == torch.int64
    actions[6, 1] = 2
    with pytest.raises(UsageError, match=r"Row 6 .*outside Multi"):
        read(table(actions=actions), LINE, space)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (table(rewards=None), r"no `rewards` among the keys \(observations, actions"),
        (table(terminals=None), "no `terminals`"),
        (table(obs=np.zeros(7)), "`observations` and `obs` both name"),
        (table(dones=np.arange(7) == 2), "`dones` disagrees .* row 1"),
        (table(timeouts=None, dones=np.arange(7) == 4), "`dones` disagrees .* row 1"),
        (table(rewards=np.zeros(6)), "`rewards` has 6 rows, but `actions` has 7"),
        (table(observations=np.zeros(9)), "`observations` has 9 rows"),
        ({name: value[:0] for name, value in table().items()}, "empty"),
        ({name: value[:1] for name, value in table().items()}, "No row has a known next"),
        (changed("rewards", 3, np.nan), "Row 3 of `rewards` holds nan"),
        (changed("observations", 2, 1e300), "Row 2 of `observations` .* too large"),
        (changed("actions", 5, 0.5), "Row 5 of `actions` .* not a whole number"),
        (changed("actions", 5, 2), r"Row 5 of `actions` .* outside Discrete\(3"),
        (changed("terminals", 6, 0.99), "Row 6 of `terminals` .* neither 0 nor 1"),
        (table(observations=np.zeros((7, 2))), r"shape \(2,\), but the task needs \(1,\)"),
        (table(observations=[[0], [1, 2]]), "differ in shape"),
        (table(actions=["left"] * 7), "real numbers"),
        (table(rewards=1.0), "single value"),
        ([table()], "not a list"),
        ("absent.npz", "absent.npz: There is no such file"),
        (__file__, r"Expected .*\.npz file"),
    ],
)
def test_bad_data_is_refused_with_its_cause(source, message):
    with pytest.raises(UsageError, match=message):
        read(source)


def test_a_key_that_is_nearly_an_optional_field_is_pointed_out(caplog):
    read(table(next_observatons=table()["observations"], next_actions=ENDS))
    assert "`next_observatons` is not read" in caplog.text
    assert "next_actions" not in caplog.text


def test_pickles_are_not_loaded_even_from_a_file_that_allows_them(tmp_path):
    path = save(tmp_path / "a.npz", table(observations=np.array([{"a": 1}] * 7)))
    with np.load(path, allow_pickle=True) as archive:
        for source in (path, archive):
            with pytest.raises(UsageError, match="never unpickled"):
                read(source)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("share", [0, 0.5, 0.95])
def test_a_file_that_was_cut_short(suffix, share, tmp_path):
    path = save(tmp_path / f"a{suffix}", table())
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UsageError, match="damaged"):
        read(path)


def test_a_size_beyond_memory_is_refused_from_the_headers(tmp_path):
    h5py, rows = pytest.importorskip("h5py"), 10**13
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w") as archive,
        h5py.File(tmp_path / "a.h5", "w") as file,
    ):
        for name in ("obs", "actions", "rewards", "dones"):
            file.create_dataset(name, (rows,), "f4", chunks=(1000,))
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (rows,)}
                np.lib.format.write_array_header_1_0(member, header)
    for name in ("a.npz", "a.h5"):
        with pytest.raises(UsageError, match=r"needs 240,000\.0 GB"):
            read(tmp_path / name)


def test_only_npz_works_without_the_extra(tmp_path, monkeypatch):
    for name in {"h5py", "minari", *(name for name in sys.modules if name.startswith("minari."))}:
        monkeypatch.setitem(sys.modules, name, None)
    assert len(read(save(tmp_path / "a.npz", table()))) == 5
    (tmp_path / "a.h5").touch()
    for source in (tmp_path / "a.h5", "line/steps-v0"):
        with pytest.raises(MissingPluginError, match=r'pip install "\.\[offline\]"'):
            read(source)


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Writes the episodes of `table` as the Minari dataset line/steps-v0."""
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(space=LINE, observe=np.asarray, fields=None, **options):
        fields, episodes = fields or table(), []
        for rows in (slice(0, 2), slice(2, 5), slice(5, 7)):
            obs, *steps = (column[rows] for column in fields.values())
            names = ("actions", "rewards", "terminations", "truncations")
            own = dict(
                zip(names, steps, strict=True), observations=observe(np.r_[obs, obs[-1:] + 1])
            )
            episodes.append(minari.data_collector.EpisodeBuffer(**own))
        with warnings.catch_warnings(action="ignore"):  # about the missing author and the like
            return minari.create_dataset_from_buffers(
                "line/steps-v0", episodes, observation_space=space, action_space=THREE, **options
            )

    return write


def test_minari_by_id_folder_and_object(record, tmp_path):
    whole, folder = record(), tmp_path / "line" / "steps-v0"
    expected = read(table(next_observations=table()["observations"] + 1))
    for source in ("line/steps-v0", folder, str(folder / "data"), whole):
        dataset = read(source)
        assert (dataset.fingerprint, dataset.returns) == (expected.fingerprint, [3, 28])
    part = read(whole.filter_episodes(lambda episode: episode.id == 1))
    assert windows(part, 2) == [(10, 12, 12, 1), (11, 24, 13, 1), (12, 16, 13, 1)]
    with pytest.raises(UsageError, match="empty"):
        read(whole.filter_episodes(lambda episode: False))
    with pytest.raises(UsageError, match="give its folder"):
        read(folder / "data" / "main_data.hdf5")


def test_minari_with_nested_observations_and_jpeg_images(record):
    rows = filled(read(record(NESTED, nested), NESTED)).rows(np.arange(7))
    after = torch.tensor([1, 2, 11, 12, 13, 21, 22])
    assert_same(rows['next_obs["parts", 0]'], after)
    images = after.to(torch.uint8).view(7, 1, 1, 1).expand(7, 32, 32, 3)
    assert_same(rows['next_obs["image"]'], images, atol=1)


def test_minari_faults(record, tmp_path):
    with pytest.raises(UsageError, match="minari download line/steps-v0"):
        read("line/steps-v0")
    record(fields=changed("rewards", 3, np.nan))
    with pytest.raises(UsageError, match="Episode 1: Row 1 of `rewards` holds nan"):
        read("line/steps-v0")
    with pytest.raises(UsageError, match=r"Episode 0: .* needs \(2,\)"):
        read("line/steps-v0", spaces.Box(0, 1, (2,)))
    data = tmp_path / "line" / "steps-v0" / "data"
    (data / "main_data.hdf5").write_bytes(b"")
    metadata = json.loads((data / "metadata.json").read_text())
    for content, message in [
        (metadata, "damaged"),
        (metadata | {"total_steps": 10**13}, r"needs 240,000\.0 GB"),
        ({k: v for k, v in metadata.items() if k != "action_space"}, "would run the code"),
    ]:
        (data / "metadata.json").write_text(json.dumps(content))
        with pytest.raises(UsageError, match=message):
            read("line/steps-v0")
