//! The interpreter of a long-lived sandbox.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::client::{EVENTS, sh};
use crate::support::process::{Sleeper, signal};
use crate::support::wait_until;
use crate::{both, start};

#[test]
fn cells_keep_their_variables_until_a_restart() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let python = acme.sandbox(json!({})) + "/python";
    let cell = |code: &str| acme.post(&python, json!({"code": code})).json(200);
    assert_eq!(cell("secret = 6")["status"], "ok");
    let late = acme.post(&python, json!({"code": "while True: pass", "timeout": "200ms"})).json(200);
    assert_eq!((&late["status"], &late["state_lost"]), (&json!("timed_out"), &json!(false)));
    assert_eq!(cell("secret * 7")["value"], json!({"text": "42"}));
    let wrong =
        [(json!({"code": "1", "timeout": "9d"}), "timeout"), (json!({"code": "#".repeat(5 << 20)}), "code")];
    for (body, field) in wrong {
        let answer = acme.post(&python, body);
        assert!(answer.text().contains(&format!("\"field\":\"{field}\"")), "{}", answer.text());
    }

    acme.delete(&python).is(204);
    let failed = cell("secret");
    assert_eq!((&failed["error"]["name"], &failed["state_lost"]), (&json!("NameError"), &json!(false)));
    let schemas = &server.stranger().get("/openapi.json").json(200)["components"]["schemas"];
    let keys = |object: &Value| BTreeSet::from_iter(object.as_object().unwrap().keys().cloned());
    let parts =
        [("CellOutput", &failed), ("Exception", &failed["error"]), ("Frame", &failed["error"]["frames"][0])];
    for (name, part) in parts {
        // A result has it only under a policy with secrets.
        assert_eq!(keys(part), &keys(&schemas[name]["properties"]) - &["secrets".into()].into());
    }
    let audit = server.audit(5);
    assert_eq!((&audit[1]["route"], &audit[1]["status"]), (&json!("python"), &json!("timed_out")));
    assert!(!json!(audit).to_string().contains("secret"));
}

#[test]
fn an_interpreter_keeps_its_memory_reserved_between_cells() {
    let server = start(&both("max_memory = '150MiB'\nmax_queued = 0"));
    let acme = server.client("acme");
    let limits = json!({"limits": {"memory": "100MiB"}});
    let (first, second) = (acme.sandbox(limits.clone()), acme.sandbox(limits));
    let cell = |sandbox: &str, code: &str| acme.post(&format!("{sandbox}/python"), json!({"code": code}));
    cell(&first, "1").is(200);
    cell(&second, "1").is(429);
    acme.exec(&second, sh("true")).is(429);
    assert_eq!(cell(&first, "import os; os._exit(1)").json(200)["state_lost"], true);
    cell(&second, "1").is(200);
    acme.delete(&format!("{second}/python")).is(204);
    cell(&first, "1").is(200);
    acme.delete(&first).is(204);
    cell(&second, "1").is(200);
}

#[test]
fn a_client_that_disconnects_interrupts_its_cell() {
    let server = start(&both(""));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let python = acme.sandbox(json!({})) + "/python";
    let stream = acme.open(
        "POST",
        &python,
        json!({"code": format!("import os; x = 1; os.system('{sleeper}')")}).to_string(),
    );
    wait_until("it sleeps", || sleeper.count() == 1);
    drop(stream);
    wait_until("it is interrupted", || sleeper.count() == 0);
    assert_eq!(acme.post(&python, json!({"code": "x"})).json(200)["value"]["text"], "1");
}

#[test]
fn what_an_interpreter_leaves_between_cells_still_counts_after_its_end() {
    let server = start(&both("max_memory = '150MiB'"));
    let (acme, sleeper) = (server.client("acme"), Sleeper::new());
    let sandbox = acme.sandbox(json!({}));
    let python = format!("{sandbox}/python");
    let code = format!("import os; os.system('({sleeper}; head -c 40M /dev/zero > big; mkdir done) &')");
    acme.post(&python, json!({"code": code})).is(200);
    wait_until("it sleeps", || sleeper.count() == 1);
    signal(sleeper.pids()[0], rustix::process::Signal::KILL);
    wait_until("it has written", || {
        acme.get(&format!("{sandbox}/stat?path=done")).text().contains("\"folder\"")
    });
    acme.delete(&python).is(204);
    acme.run(sh("true")).is(429);

    let small = acme.sandbox(json!({"limits": {"memory": "2MiB"}})) + "/python";
    acme.delete(&sandbox).is(204);
    assert!(acme.post(&small, json!({"code": "1"})).text().contains("did not start"));
    server.until_metric("memory_reserved_bytes", 0);
}

#[test]
fn named_interpreters_have_variables_of_their_own_up_to_a_cap() {
    let server = start(&both(""));
    let acme = server.client("acme");
    let python = acme.sandbox(json!({})) + "/python";
    let cell = |query: &str, code: &str| acme.post(&format!("{python}{query}"), json!({"code": code}));
    let queries = Vec::from_iter((0..8).map(|number| format!("?name=n{number}")).chain([String::new()]));
    queries.iter().for_each(|query| _ = cell(query, &format!("x = {query:?}")).is(200));
    cell("?name=more", "1").over_quota("8 named interpreters");
    acme.delete(&format!("{python}?name=n0")).is(204);
    assert_eq!(cell("?name=more", "x").json(200)["error"]["name"], "NameError");
    for query in &queries[1..] {
        assert_eq!(cell(query, "print(x, end='')").json(200)["stdout"], *query);
    }
    assert_eq!(cell("?name=a.b", "1").error(400, "invalid_request")["field"], "name");
}

#[test]
fn a_cells_events_come_in_order_and_a_client_that_leaves_them_interrupts_it() {
    let server = start(&both(""));
    let (acme, sleeper) = (server.client("acme").header(EVENTS), Sleeper::new());
    let python = acme.sandbox(json!({})) + "/python";
    let code = format!("import os; x = 6; print('early', flush=True); os.system('{sleeper}')");
    let stream = acme.open("POST", &python, json!({"code": code}).to_string());
    wait_until("its output arrives while it runs", || {
        let mut seen = [0; 4096];
        stream.peek(&mut seen).unwrap();
        String::from_utf8_lossy(&seen).contains("early") && sleeper.count() == 1
    });
    drop(stream);
    wait_until("it is interrupted", || sleeper.count() == 0);

    let code = "os.write(1, b'a'); display(x); os.write(2, b'b'); x * 7";
    let mut events = acme.post(&python, json!({"code": code})).events();
    let (name, result) = events.pop().unwrap();
    assert_eq!((name.as_str(), &result["value"]["text"]), ("result", &json!("42")));
    assert_eq!(
        json!(events[1..]),
        json!([["stdout", {"data": "a"}], ["display", {"text": "6"}], ["stderr", {"data": "b"}]])
    );
    assert_eq!(
        acme.post(&python, json!({"code": "#".repeat(5 << 20)})).error(413, "too_large")["field"],
        "code"
    );
}
