//! The pool, which is on unless the operator turns it off.

use serde_json::json;

use crate::client::{EVENTS, sh, with};
use crate::support::wait_until;
use crate::{both, start, tenant};

const SHOWS_MODULES: &str = "import sys; print('decimal' in sys.modules)";

#[test]
fn runs_come_from_the_pool_whatever_their_limits_and_form() {
    let server = start(&format!("[pool]\npreload = ['decimal']\n{}", tenant("acme", "")));
    let acme = server.client("acme");
    server.until_metric("pool_ready", 3);
    let narrow = json!({"limits": {"memory": "64MiB", "timeout": 20, "disk": "8MiB"}});
    assert_eq!(acme.run(with(sh("df --output=size . | tail -1"), narrow)).stdout().trim(), "8192");
    let plain = json!({"language": "python", "code": SHOWS_MODULES});
    assert_eq!(acme.header(EVENTS).run(plain).events().last().unwrap().1["stdout"], "False\n");
    let importing = json!({"language": "python", "code": format!("{SHOWS_MODULES}\nimport decimal")});
    assert_eq!(acme.run(importing).stdout(), "True\n");
    server.until_metric("pool_hits_total", 3);
}

#[test]
fn a_module_that_is_missing_is_reported_and_costs_nothing_but_speed() {
    let server = start(&format!("[pool]\npreload = ['absent']\n{}", both("")));
    wait_until("it is reported", || server.log().contains("No module named 'absent'"));
    let out = server.client("acme").run(json!({"language": "python", "code": "import absent"})).json(200);
    assert!(out["stderr"].as_str().unwrap().starts_with("Traceback"), "{out}");
}

#[test]
fn a_size_of_zero_turns_it_off() {
    let server = start(&format!("[pool]\nsize = 0\n{}", both("")));
    (0..3).for_each(|_| _ = server.client("acme").run(sh("true")).stdout());
    assert!(server.client("acme").get("/metrics").text().contains("stockade_pool_hits_total 0\n"));
}
