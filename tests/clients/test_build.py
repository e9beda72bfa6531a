"""How the harnesses run `stockade image build`. A shell stands in for it."""

import asyncio

import pytest
from support import WAIT_TIMEOUT

from stockade import StockadeError, _build


def run(script, folder):
    return _build._run(["sh", "-c", script, folder], _build.Build(folder, folder / "Dockerfile"))


def test_only_the_end_of_a_builds_output_is_kept_and_none_is_on_disk(tmp_path):
    script = "yes | head -c 8M >&2; [ -f /dev/stderr ] || echo the cause >&2; exit 1"
    with pytest.raises(StockadeError, match="y\nthe cause$") as raised:
        asyncio.run(run(script, tmp_path))
    assert len(str(raised.value)) < 5000


def test_a_cancelled_build_can_write_while_it_cleans_up(tmp_path):
    script = """
        cd "$0"; trap 'yes | head -c 8M >&2 && touch cleaned; exit' TERM
        touch started; for _ in $(seq 2400); do sleep 0.05; done
    """

    async def main():
        building = asyncio.create_task(run(script, tmp_path))
        async with asyncio.timeout(WAIT_TIMEOUT):
            while not (tmp_path / "started").exists():
                assert not (await asyncio.wait([building], timeout=0.05))[0]
        building.cancel()
        await asyncio.wait([building])
        assert building.cancelled() and (tmp_path / "cleaned").exists()

    asyncio.run(main())


def test_a_variable_of_the_callers_is_not_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr(_build, "find_binary", lambda: "stockade")
    monkeypatch.setenv("TOKEN", "canary")
    monkeypatch.setenv("MODE", "the caller's")
    build = _build.Build(tmp_path, tmp_path / "Dockerfile", (("MODE", "own"), ("TOKEN", "canary")))
    flags = [flag for flag in _build.Builder({}, None)._command(build) if flag.startswith("--build-arg")]
    assert flags == ["--build-arg=MODE=own", "--build-arg=TOKEN"]
