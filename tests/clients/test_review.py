"""Reviewed folders, from a local client."""

import pytest
from support import HOST

import stockade


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (folder := tmp_path / "project").mkdir()
    (folder / "old").write_text("old\n")
    return folder


def test_a_result_lists_the_changes_and_the_store_applies_them(project):
    store = stockade.ChangeStore(**HOST)
    with stockade.Client(review=[f"{project}:/workspace"], **HOST) as client:
        changes = client.exec("echo new > old; touch -- .bashrc --json").changes
        assert client.exec("true").changes == stockade.Changes(id=None, folders=(str(project),), files=())
    listed = [(file.path, file.kind, bool(file.warning)) for file in changes.files]
    assert listed == [("--json", "created", False), (".bashrc", "created", True), ("old", "modified", False)]
    assert (store.list(), (project / "old").read_text()) == ([changes], "old\n")
    assert store.diff(changes.id, ["old"]).endswith("-old\n+new\n")
    for paths in ([], "old", [1], ["a\0"]):
        with pytest.raises(stockade.InvalidRequestError):
            store.apply(changes.id, paths)

    (project / ".bashrc").touch()
    with pytest.raises(stockade.ConflictError, match=r"\.bashrc"):
        store.apply(changes.id)
    assert store.apply(changes.id, ["--json", project / "old"]).files == changes.files[::2]
    assert (project / "old").read_text() == "new\n"
    store.discard(changes.id)
    with pytest.raises(stockade.NotFoundError):
        store.diff(changes.id)


def test_closing_a_sandbox_or_its_client_stores_what_was_written_last(project):
    with stockade.Client(review=[f"{project}:/workspace"], **HOST) as client:
        with client.sandbox() as sandbox:
            sandbox.write_file("first", "")
        left_open = client.sandbox()
        left_open.write_file("second", "")
    sets = stockade.ChangeStore(**HOST).list()
    assert [[file.path for file in changes.files] for changes in sets] == [["first"], ["second"]]
    assert [path.name for path in project.iterdir()] == ["old"]
