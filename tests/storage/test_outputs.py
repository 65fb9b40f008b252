import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from regraft import RegraftError, Source
from regraft.storage.manifest import list_files
from regraft.storage.outputs import OutputDirectory, OutputFile

RELEASED_DIRECTORY = Path(__file__).parents[1] / "data" / "released"


def create_writer(*names, content="new"):
    def write_files(directory):
        for name in names:
            (directory / name).write_text(content)

    return write_files


def read_files(directory):
    return {name: (directory / name).read_text() for name in list_files(directory)}


@pytest.fixture
def model_directory(tmp_path):
    """An earlier output, to which the user added a data file."""
    path = tmp_path / "model"
    OutputDirectory(path, overwrite=False, inputs=[]).publish(create_writer("config.json", "stale.bin", content="old"))
    (path / "train.csv").write_text("user")
    return path


def test_overwrite_replaces_only_files_that_regraft_wrote(model_directory):
    output = OutputDirectory(model_directory, overwrite=True, inputs=[Source(location=model_directory / "train.csv")])
    output.publish(create_writer("config.json"))
    assert read_files(model_directory) == {"config.json": "new", "train.csv": "user"}
    assert list(model_directory.parent.iterdir()) == [model_directory]


def test_earlier_output_requires_overwrite(model_directory):
    with pytest.raises(RegraftError, match="`overwrite=True`"):
        OutputDirectory(model_directory, overwrite=False, inputs=[])


def test_new_file_never_replaces_user_file_of_same_name(model_directory):
    expected = read_files(model_directory)
    with pytest.raises(RegraftError, match=r"train\.csv exists"):
        OutputDirectory(model_directory, overwrite=True, inputs=[]).publish(create_writer("config.json", "train.csv"))
    assert read_files(model_directory) == expected


@pytest.mark.parametrize("relative_path", ["model", "model/stale.bin", "link"])
def test_directory_output_never_replaces_input(relative_path, model_directory, tmp_path):
    (tmp_path / "link").symlink_to(model_directory)
    with pytest.raises(RegraftError, match="would replace the input"):
        OutputDirectory(model_directory, overwrite=True, inputs=[None, "owner/name", tmp_path / relative_path])


def test_file_created_during_run_is_kept(tmp_path):
    with OutputDirectory(tmp_path / "model", overwrite=False, inputs=[]) as output:
        output.path.mkdir()
        (output.path / "notes.txt").write_text("user")
        output.publish(create_writer("config.json"))
    assert read_files(output.path) == {"config.json": "new", "notes.txt": "user"}


@pytest.mark.parametrize("output_class", [OutputDirectory, OutputFile])
def test_output_published_during_run_is_not_replaced(output_class, tmp_path):
    write = create_writer("config.json") if output_class is OutputDirectory else Path.touch
    first, second = (output_class(tmp_path / "output", overwrite=False, inputs=[]) for _ in range(2))
    first.publish(write)
    second.work_directory.mkdir()
    with pytest.raises(RegraftError, match="exists"):
        second.publish(write)
    assert second.work_directory.exists()


@pytest.mark.parametrize("name", ["expert-1", "expert-1-lora", "classifier-1", "overlay-1", "overlay-2"])
def test_released_directory_without_manifest_is_replaced(name, tmp_path):
    path = shutil.copytree(RELEASED_DIRECTORY / name, tmp_path / name)
    (path / "README.md").write_text("user")
    OutputDirectory(path, overwrite=True, inputs=[]).publish(create_writer("config.json"))
    assert read_files(path) == {"config.json": "new", "README.md": "user"}


def test_calibrated_user_model_is_not_replaced(tmp_path):
    (tmp_path / "config.json").write_text("user")
    (tmp_path / "regraft.json").write_text(json.dumps({"format": "regraft-expert", "version": 1, "alpha": 0.5}))
    with pytest.raises(RegraftError, match="files that regraft didn't write"):
        OutputDirectory(tmp_path, overwrite=True, inputs=[])


def test_mount_point_directory_is_not_renamed(tmp_path, monkeypatch):
    path = tmp_path / "volume"
    (path / "lost+found").mkdir(parents=True)
    inode = path.stat().st_ino
    monkeypatch.setattr(os.path, "ismount", lambda candidate: candidate == path)
    for overwrite in (False, True):
        with OutputDirectory(path, overwrite=overwrite, inputs=[]) as output:
            output.work_directory.mkdir()
            assert list(tmp_path.iterdir()) == [path]
            output.publish(create_writer("config.json"))
    assert path.stat().st_ino == inode
    assert sorted(os.listdir(path)) == [".regraft-manifest.json", "config.json", "lost+found"]


def test_second_run_on_locked_output_is_refused(tmp_path):
    def write_output():
        OutputFile(tmp_path / "a.html", overwrite=True, inputs=[]).write_text("second")

    first_run = OutputFile(tmp_path / "a.html", overwrite=True, inputs=[])
    with ThreadPoolExecutor(1) as executor:
        with first_run, pytest.raises(RegraftError, match="Another run is writing"):
            executor.submit(write_output).result()
        executor.submit(write_output).result()
    assert read_files(tmp_path) == {"a.html": "second"}


@pytest.mark.parametrize(
    ("output_name", "input_name"),
    [("data.zip", "data.zip/train.csv"), ("link.zip", "data.zip"), ("model/config.json", "model")],
)
def test_file_output_never_replaces_input(output_name, input_name, model_directory, tmp_path):
    (tmp_path / "data.zip").touch()
    (tmp_path / "link.zip").symlink_to(tmp_path / "data.zip")
    with pytest.raises(RegraftError, match="would replace the input"):
        OutputFile(tmp_path / output_name, overwrite=True, inputs=[tmp_path / input_name])


def test_unrelated_file_in_model_directory_can_be_replaced(model_directory):
    OutputFile(model_directory / "train.csv", overwrite=True, inputs=[model_directory]).write_text("new")
    assert (model_directory / "train.csv").read_text() == "new"


def test_full_disk_gives_one_line_and_keeps_earlier_output(model_directory):
    def fail_to_write(directory):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected = read_files(model_directory)
    with pytest.raises(RegraftError, match=r"^Can't write .*model: No space left on device\.$"):
        OutputDirectory(model_directory, overwrite=True, inputs=[]).publish(fail_to_write)
    assert read_files(model_directory) == expected
