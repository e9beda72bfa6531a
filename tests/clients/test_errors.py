"""The exception classes, against a stand-in service that answers with any error."""

import contextlib
import copy
import http.server
import json
import pickle
import re
import threading

import pytest
from support import CHECKOUT

import stockade
from stockade import StockadeError


def library_codes():
    """The variants of the library's `ErrorCode`."""
    [source] = (
        text for path in CHECKOUT.glob("src/error*.rs") if "enum ErrorCode" in (text := path.read_text())
    )
    variants = source.partition("pub enum ErrorCode {")[2].partition("\n}")[0]
    return re.findall(r"^    (\w+),$", variants, re.MULTILINE)


@contextlib.contextmanager
def answering(status, body):
    """A client whose every request gets this answer."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with stockade.Client(f"http://127.0.0.1:{server.server_port}", key="key") as client:
                yield client
        finally:
            server.shutdown()


def raised_for(**error):
    with answering(400, {"error": error}) as client, pytest.raises(StockadeError) as caught:
        client.exec("true")
    return caught.value


def test_each_of_the_librarys_codes_has_an_exported_class():
    variants = library_codes()
    assert "NotFound" in variants
    for variant in variants:
        code = re.sub(r"(?<!^)(?=[A-Z])", "_", variant).lower()
        error = raised_for(code=code, message="why")
        assert type(error) is getattr(stockade, f"{variant}Error") and f"{variant}Error" in stockade.__all__
        assert str(error) == "why"
        assert vars(error) == {"code": code, "field": None, "hint": None, "request_id": None}


@pytest.mark.parametrize(("code", "kind"), [("too_large", stockade.TooLargeError), ("newer", StockadeError)])
def test_an_error_keeps_its_details_when_pickled_or_copied(code, kind):
    details = {"code": code, "field": "stdin", "hint": "Send less", "request_id": "r1"}
    error = raised_for(message="stdin: too long. Send less", added_later=1, **details)
    for same in (error, pickle.loads(pickle.dumps(error)), copy.copy(error)):
        assert (type(same), str(same), vars(same)) == (kind, "stdin: too long. Send less", details)


def test_the_error_for_a_lost_sandbox_names_its_last_snapshot():
    assert raised_for(code="not_found", message="lost", last_snapshot="s1").last_snapshot == "s1"
    assert raised_for(code="not_found", message="unknown").last_snapshot is None


def test_the_packages_own_errors_have_classes_too(tmp_path):
    with pytest.raises(stockade.InvalidRequestError):
        stockade.Client("ftp://localhost", key="key")
    with (
        stockade.Client(f"unix:{tmp_path}/none", key="key") as client,
        pytest.raises(stockade.UnavailableError),
    ):
        client.exec("true")
    with pytest.raises(stockade.UnavailableError) as caught:
        client.exec("true")
    assert (str(caught.value), caught.value.hint) == ("the client is closed. Make another", "Make another")


def test_the_base_class_takes_its_arguments_by_position():
    error = StockadeError("not_found", "gone", "path")
    assert (error.code, str(error), error.field, error.hint) == ("not_found", "gone", "path", None)
