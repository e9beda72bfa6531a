"""Streamed cells and named interpreters."""

from concurrent.futures import ThreadPoolExecutor

from support import entered, refused

import stockade

WAIT_FOR_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"


def test_a_cell_streams_before_it_ends(devbox):
    python = devbox.interpreter()
    with python.stream(f"print('é', end='', flush=True); display(7)\n{WAIT_FOR_GO}x = 6; x") as stream:
        chunk, shown = next(stream), next(stream)
        assert (chunk.stream, chunk.text, chunk.data) == ("stdout", "é", "é".encode())
        assert shown == stockade.Rich(text="7")
        devbox.write_file("go", "")
        cell = stream.wait()
    assert (cell.stdout, cell.displays, cell.value.text) == ("é", (shown,), "6")
    with python.stream("print('up', flush=True); time.sleep(600)") as stream:
        next(stream)
    assert "interrupted" in str(refused(stream.wait))
    assert python.run("x").value.text == "6"
    assert refused(lambda: entered(python.stream("1", timeout="soon"))).field == "timeout"


def test_named_interpreters_are_separate_and_run_at_once(devbox):
    with ThreadPoolExecutor() as pool, devbox.interpreter("one") as one:
        waiting = pool.submit(one.run, f"x = 1\n{WAIT_FOR_GO}")
        assert devbox.interpreter().run("x = 0; open('go', 'w').close()").ok and waiting.result().ok
        assert devbox.interpreter("one").run("x").value.text == "1"
    assert one.run("x").error.name == "NameError"
    assert devbox.interpreter().run("x").value.text == "0"
    assert refused(lambda: devbox.interpreter("a&b").run("1")).code == "invalid_request"
