"""The playground in Chromium, against the real service."""

import json
import os
import re
import select
import shutil
import socket

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from support import WAIT_TIMEOUT, science_venv, skip, wait_until


@pytest.fixture(scope="module")
def url(serve, keys):
    config = f"""
        [tenants.one]
        key_sha256 = ["{keys["key_sha256"]}"]
        policies = ["default", "strict"]
    """
    return serve(config, VIRTUAL_ENV=str(science_venv()))


@pytest.fixture(scope="module")
def api(url, keys):
    headers = {"Authorization": f"Bearer {keys['key']}"}
    with httpx.Client(base_url=f"{url}/v1", headers=headers, timeout=WAIT_TIMEOUT) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        skip("chromium is not on the PATH")
    expect.set_options(timeout=WAIT_TIMEOUT * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def login_page(browser, url, api):
    """After each test: the page had no uncaught error, asked no other origin and left no sandbox."""
    with browser.new_context() as context:
        context.set_default_timeout(WAIT_TIMEOUT * 1000)
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.frame.parent_frame or requests.append(request.url))
        page.goto(f"{url}/playground")
        yield page
        if not page.is_closed():
            page.goto("about:blank")
        try:
            wait_until(lambda: all("client" not in one["labels"] for one in sandboxes(api)))
        finally:
            for one in sandboxes(api):
                api.delete(f"sandboxes/{one['id']}")
    assert errors == []
    assert requests and [one for one in requests if not one.startswith(f"{url}/")] == []


@pytest.fixture
def page(login_page, keys):
    connect(login_page, keys["key"])
    expect(button(login_page, "Run")).to_be_visible()
    return login_page


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def sandboxes(api):
    return api.get("sandboxes").json()["sandboxes"]


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def field(scope, name):
    return scope.get_by_role("textbox", name=name, exact=True)


def connect(page, key):
    page.get_by_label("API key").fill(key)
    button(page, "Connect").click()


def show(page, view):
    page.get_by_role("tab", name=view).click()


def run(page, code):
    field(page, "Code").fill(code)
    button(page, "Run").click()


def run_cell(page, code, verdict="Done"):
    button(page, "Add cell").click()
    cell = page.get_by_role("region", name=f"Cell {page.locator('.cell').count()}", exact=True)
    run(cell, code)
    expect(cell.get_by_role("status")).to_contain_text(verdict)
    return cell


def expect_verdict(page, text):
    expect(page.get_by_role("status")).to_have_text(text)


def answer(page, text):
    field(page, "Input").fill(text)
    field(page, "Input").press("Enter")


def test_a_csharp_program_of_two_files_gets_an_answer_to_its_prompt(page, api):
    if not os.environ.get("DOTNET_ROOT"):
        skip("scripts/install-toolchains has not provided dotnet")
    page.get_by_label("Language").select_option("csharp")
    page.get_by_role("tab", name="Greeter.cs").click()
    field(page, "Code").fill(field(page, "Code").input_value().replace("Hello", "Welcome"))
    button(page, "Run").click()
    expect(page.get_by_role("log")).to_have_text("What is your name?")
    answer(page, "Zoë")
    expect_verdict(page, "Exited with 0")
    assert page.get_by_role("log").text_content() == "What is your name? Zoë\nWelcome, Zoë!\n"
    expect(page.get_by_label("Result")).to_contain_text(re.compile(r"Wall time\d.*Peak memory[\d.]+ MiB"))
    assert sandboxes(api) == []


def test_a_c_prompt_is_not_buffered_and_a_compile_error_is_shown(page):
    page.get_by_label("Language").select_option("c")
    button(page, "Run").click()
    expect(page.get_by_role("log")).to_have_text("What is your name?")
    button(page, "End input").click()
    expect_verdict(page, "Exited with 0")
    run(page, "int main(void) { return missing; }")
    expect_verdict(page, "Compile error")
    expect(page.get_by_role("log")).to_contain_text(re.compile("main.c:1:.*missing"))


def test_files_are_added_read_and_removed_and_pipes_keep_the_streams_apart(page):
    button(page, "Add file").click()
    field(page, "File name").fill("data/word.txt")
    field(page, "Code").fill("stored")
    page.get_by_role("tab", name="main.py").click()
    page.get_by_label("Terminal").uncheck()
    run(page, "import sys\nprint(open('data/word.txt').read())\nsys.exit(input())")
    expect(page.get_by_role("log")).to_have_text("stored")
    answer(page, "typed")
    expect_verdict(page, "Exited with 1")
    expect(page.locator("#output .stderr")).to_have_text("typed")
    page.get_by_role("tab", name="data/word.txt").click()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Remove file").click()
    button(page, "Run").click()
    expect(page.get_by_role("log")).to_contain_text("FileNotFoundError")


def test_an_endless_flood_is_bounded_and_can_be_stopped(page, api):
    run(page, "while True: print('x' * 70)")
    expect(page.get_by_role("log")).to_contain_text("Some earlier output is not shown")
    button(page, "Stop").click()
    expect_verdict(page, "Stopped")
    expect(page.get_by_label("Result")).to_contain_text("CPU time")
    assert sandboxes(api) == []
    run(page, "for n in range(30_000): print(n)\nprint('1%\\r\\x1b[32m100%\\x1b[0m')")
    expect_verdict(page, "Exited with 0")
    kept = page.get_by_role("log").text_content()
    assert kept.endswith("\n29999\n100%\n") and len(kept) < 101_000


def test_a_refusal_is_shown_with_its_advice_and_the_layers(page, api):
    page.get_by_role("combobox", name="Policy").select_option("strict")
    expect(page.locator("#limits")).to_have_text("10s timeout · 256MiB memory · no network")
    # A denial has a note only if the program fails.
    run(page, field(page, "Code").input_value() + "raise SystemExit(1)")
    expect(page.get_by_role("log")).to_have_text("What is your name?")
    [sandbox] = sandboxes(api)
    assert sandbox["policy"] == "strict"
    answer(page, "Ada")
    expect(page.get_by_label("Denials")).to_have_text("syscall mount")
    expect(page.get_by_label("Notes")).to_contain_text("Trying again will not help")
    enforced = sandbox["enforced"]
    expect(page.get_by_label("Enforced layers").get_by_role("listitem")).to_have_text(
        [
            f"Namespaces {', '.join(enforced['namespaces'])}",
            f"Landlock ABI {enforced['landlock_abi']}",
            "seccomp filter",
            f"cgroup {enforced['cgroup']}",
        ]
    )


def test_the_notebook_shows_a_table_and_a_plot_and_keeps_variables_until_a_restart(page, api):
    show(page, "Notebook")
    button(page, "Run all").click()
    expect(page.get_by_label("Cell 1").get_by_role("log")).to_have_text("1020")
    table = page.get_by_label("Cell 2").frame_locator("iframe")
    expect(table.get_by_role("row").last).to_have_text("4 5 310", use_inner_text=True)
    expect(page.get_by_label("Cell 3").get_by_role("img")).not_to_have_js_property("naturalWidth", 0)
    endless = run_cell(page, "import time\nprint('started')\ntime.sleep(600)", "Running")
    expect(endless.get_by_role("log")).to_have_text("started")
    button(endless, "Stop").click()
    expect(run_cell(page, "max(runs)").get_by_role("log")).to_have_text("310")
    [first] = sandboxes(api)
    button(page, "Restart").click()
    expect(run_cell(page, "runs", "Error").get_by_role("log")).to_contain_text("NameError")
    wait_until(lambda: first not in sandboxes(api))
    # As the service does with an idle one.
    api.delete(f"sandboxes/{sandboxes(api)[0]['id']}").raise_for_status()
    expect(run_cell(page, "1", "Failed").get_by_role("alert")).to_contain_text("sandbox")
    expect(run_cell(page, "2").get_by_role("log")).to_have_text("2")


def test_the_account_lists_sandboxes_jobs_and_usage(page, api):
    job = api.post("jobs", json={"run": {"command": ["true"]}}).json()["id"]
    assert api.get(f"jobs/{job}?wait=60s").json()["state"] == "finished"
    sandbox = api.post("sandboxes", json={"labels": {"team": "red"}}).json()["id"]
    show(page, "Account")
    expect(page.get_by_role("row", name=sandbox)).to_contain_text("team=red")
    expect(page.get_by_role("row", name=job)).to_contain_text("finished")
    expect(page.get_by_label("Usage")).to_contain_text(f"Runs{api.get('usage').json()['runs']}CPU time")
    api.delete(f"sandboxes/{sandbox}").raise_for_status()
    button(page, "Refresh").click()
    expect(page.get_by_label("Sandboxes")).to_contain_text("None")


def test_a_wrong_key_is_refused_and_the_right_one_is_kept_in_memory_only(login_page, url, keys):
    page = login_page
    connect(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The service does not know this key.")
    expect(page.get_by_role("tab")).to_have_count(0)
    connect(page, keys["key"])
    run(page, "pass")
    expect_verdict(page, "Exited with 0")
    assert page.context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}
    assert (page.evaluate("sessionStorage.length"), page.url) == (0, f"{url}/playground")
    assert keys["key"] not in page.content() + page.get_by_label("API key").input_value()
    page.reload()
    expect(page.get_by_label("API key")).to_be_visible()


@pytest.mark.parametrize("way", ["forget", "reload", "close"])
def test_leaving_deletes_only_the_pages_own_sandboxes(page, api, way):
    other = api.post("sandboxes", json={}).json()["id"]
    run(page, "input('started')")
    expect(page.get_by_role("log")).to_have_text("started")
    show(page, "Notebook")
    run_cell(page, "1")
    assert len(sandboxes(api)) == 3
    {"forget": button(page, "Forget key").click, "reload": page.reload, "close": page.close}[way]()
    wait_until(lambda: [one["id"] for one in sandboxes(api)] == [other])


def test_the_keyboard_alone_drives_it(login_page, keys):
    page, keyboard = login_page, login_page.keyboard

    def tab_to(target):
        for _ in range(30):
            keyboard.press("Tab")
            if target.evaluate("target => target === document.activeElement"):
                return
        pytest.fail(f"the Tab key does not reach {target}")

    expect(page.get_by_label("API key")).to_be_focused()
    keyboard.type(f"{keys['key']}\n")
    expect(page.get_by_role("tab", name="Program")).to_be_focused()
    tab_to(field(page, "Code"))
    keyboard.press("Control+A")
    keyboard.type("if True:\nprint(input('? ') * 2)")
    keyboard.press("Control+Enter")
    expect(page.get_by_role("log")).to_have_text("?")
    tab_to(field(page, "Input"))
    keyboard.type("ab\n")
    expect(page.get_by_role("log")).to_contain_text("abab")
    expect_verdict(page, "Exited with 0")
    tab_to(page.get_by_role("tab", name="Program"))
    keyboard.press("ArrowRight")
    tab_to(button(page.get_by_label("Cell 1"), "Run"))
    keyboard.press("Space")
    expect(page.get_by_label("Cell 1").get_by_role("log")).to_have_text("1020")


def test_nothing_overflows_a_narrow_screen(page):
    def overflow():
        return page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")

    page.set_viewport_size({"width": 375, "height": 667})
    long_line = f"print('{'x' * 300}')"
    button(page, "Add file").click()
    field(page, "File name").fill("x" * 100)
    page.get_by_role("tab", name="main.py").click()
    run(page, long_line)
    expect_verdict(page, "Exited with 0")
    assert overflow() == 0
    show(page, "Notebook")
    run_cell(page, long_line)
    assert overflow() == 0
    show(page, "Account")
    expect(page.get_by_role("row", name="client=playground")).to_be_visible()
    assert overflow() == 0


def hostile_markup(address):
    script = f"document.body.append('script' + ' ran'); fetch('{address}')"
    return f"""<b id="injected">shown</b><script>{script}</script><img src="{address}" onerror="{script}">
        <style>@import "{address}"; b {{ background: url({address}) }}</style>
        <link rel="preconnect" href="{address}"><LINK/rel="stylesheet" href="{address}">
        <meta http-equiv="refresh" content="0; url={address}"><base href="{address}">
        <iframe src="{address}"></iframe><iframe srcdoc="&lt;link rel=preconnect href={address}>"></iframe>
        <object data="{address}"></object><video src="{address}" poster="{address}"></video>
        <a href="{address}">link</a><form action="{address}"><button>submit</button></form>"""


def assert_nothing_ran_or_connected(page, listener):
    assert page.locator("#injected").count() == 0
    assert [frame for frame in page.frames if "script ran" in frame.locator("body").text_content()] == []
    assert select.select([listener], [], [], 0)[0] == []


def test_hostile_text_stays_text(page, api, listener):
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    markup, short = hostile_markup(address), f"<img id=injected src={address}>"
    page.get_by_label("Terminal").uncheck()
    run(page, f"import sys\nprint({markup!r})\nsys.exit({markup!r})")
    expect_verdict(page, "Exited with 1")
    expect(page.locator("#output > *")).to_have_text([markup, markup])
    button(page, "Add file").click()
    for _ in range(2):
        field(page, "File name").fill(f"../{short}")
        button(page, "Add file").click()
    expect(page.get_by_role("tab", name=short)).to_have_count(2)
    button(page, "Run").click()
    expect(page.get_by_role("alert")).to_contain_text(short)
    show(page, "Notebook")
    code = f"from IPython.display import Markdown\ndisplay({short!r}, Markdown({markup!r}))\n"
    cell = run_cell(page, f"{code}raise ValueError({markup!r})", "Error")
    expect(cell.locator(".output > *")).to_contain_text([short, markup, markup])
    sandbox = api.post("sandboxes", json={"labels": {"<b id=injected>": short}}).json()["id"]
    show(page, "Account")
    expect(page.get_by_role("row", name=sandbox)).to_contain_text(f"<b id=injected>={short}")
    assert_nothing_ran_or_connected(page, listener)


def test_hostile_html_and_svg_run_no_script_and_make_no_request(page, listener):
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
    html = hostile_markup(address)
    svg = f"""<svg xmlns="http://www.w3.org/2000/svg" width="600" height="300" onload="fetch('{address}')">
        <image href="{address}"/><foreignObject width="600" height="300">{html}</foreignObject></svg>"""
    show(page, "Notebook")
    shown = f"HTML({json.dumps(html)}), SVG({json.dumps(svg)})"
    cell = run_cell(page, f"from IPython.display import HTML, SVG\ndisplay({shown})")
    for title in ["HTML output", "SVG output"]:
        frame = cell.get_by_title(title).content_frame
        for text in ["link", "submit"]:
            frame.get_by_text(text, exact=True).click()
        assert frame.locator("#injected").evaluate("() => [origin, location.href]") == [
            "null",
            "about:srcdoc",
        ]
    # A whole request and its answer, after whatever the frames began.
    run_cell(page, "1")
    assert_nothing_ran_or_connected(page, listener)


def test_the_page_needs_no_key_and_has_a_strict_policy(url):
    response = httpx.get(f"{url}/playground/", follow_redirects=True)
    assert (response.status_code, response.url) == (200, f"{url}/playground")
    policy = dict(one.split(" ", 1) for one in response.headers["content-security-policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert policy["script-src"] == policy["connect-src"] == "'self'"
    assert set(" ".join(policy.values()).split()) == {"'none'", "'self'", "'unsafe-inline'", "data:"}


def test_it_is_not_found_when_it_is_turned_off(serve):
    url = serve("http.playground = false")
    paths = ["playground", "playground/", "playground/app.js"]
    assert [httpx.get(f"{url}/{path}").status_code for path in paths] == [404] * 3
