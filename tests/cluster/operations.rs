//! Setting a cluster up, looking at it, upgrading it, and bringing a host into it.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::Backends;
use crate::backends::{PASSWORD, free_port};
use crate::client::sh;
use crate::harness::Server;
use crate::setup::{self, both};
use crate::support::{self, wait_until};

#[test]
fn a_wrong_config_is_refused_with_its_key_and_the_fix() {
    let Some(cluster) = Backends::if_installed() else { return };
    let closed = free_port();
    let cases = [
        ("cluster.secret_file = 's3.key'".into(), "cluster.secret_file: \"", "under 32 bytes"),
        ("cluster.password_file = 's3.key'".into(), "the database", "password authentication failed"),
        (
            format!("cluster.database = 'postgres://a:{}@127.0.0.1:x/b'", PASSWORD.replace(' ', "%20")),
            "cluster.database",
            "postgres://USER",
        ),
        (format!("cluster.database = 'postgres://a@127.0.0.1:{closed}/b'"), "the database", "refused"),
        ("cluster.lease = '1s'".into(), "cluster.lease", "from 2s"),
        ("cluster.advertise = 'no-port'".into(), "cluster.advertise", "HOST:PORT"),
        ("cluster.peer_listen = '0.0.0.0:0'".into(), "cluster.advertise", "--advertise"),
        ("cluster.ca_file = 's3.key'".into(), "cluster.ca_file", "no certificate"),
        ("cluster.databse = ''".into(), "databse", "database"),
        ("storage.url = 'bucket'".into(), "storage.url", "s3://BUCKET"),
        ("storage.endpoint = 'host'".into(), "storage.endpoint", "https://HOST"),
        ("storage.access_key_id = 'another'".into(), "the object store", "403"),
        (format!("storage.endpoint = 'http://127.0.0.1:{closed}'"), "the object store", "Check [storage]"),
    ];
    let refusal = |node: &mut Server| {
        assert_eq!(node.try_launch(node.serve()).unwrap_err().code(), Some(125));
        let check =
            node.serve().args(["--check", "--config"]).arg(node.path("config.toml")).output().unwrap();
        assert_eq!(check.status.code(), Some(125), "{check:?}");
        Some(node.log()).filter(|log| !log.contains(PASSWORD) && !log.contains("%20")).unwrap()
    };
    for (own, key, fix) in cases {
        let log = refusal(&mut cluster.prepared_node(&own, &both("")));
        assert!(log.contains(key) && log.contains(fix), "{own}: {log}");
    }
    assert!(refusal(&mut cluster.prepared_node("", "")).contains("STOCKADE_API_KEY"));
    let whole = cluster.prepared_node("", &both(""));
    let config = std::fs::read_to_string(whole.path("config.toml")).unwrap();
    for (table, key, fix) in [
        ("", "storage", "needs [storage]"),
        ("", "cluster", "needs [cluster]"),
        ("storage", "access_key_id", "no keys"),
    ] {
        let mut changed: toml::Table = config.parse().unwrap();
        match changed.get_mut(table) {
            Some(table) => table.as_table_mut().unwrap().remove(key),
            None => changed.remove(key),
        };
        let mut node = cluster.prepared_node("", "");
        assert!(refusal(node.write("config.toml", changed.to_string())).contains(fix), "{}", node.log());
    }
    assert!(
        whole
            .serve()
            .args(["--check", "--config"])
            .arg(whole.path("config.toml"))
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_eq!(cluster.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'"), "0");
}

#[test]
fn the_operator_sees_each_node_until_it_leaves() {
    let Some(cluster) = Backends::if_installed() else { return };
    let [first, mut second] = [(); 2].map(|()| cluster.node("", &both("")));
    let acme = second.client("acme");
    let (_sandbox, _job) = (first.client("acme").sandbox(json!({})), acme.occupy("/v1/run"));
    let nodes = || first.cluster_command(&["nodes"]).1["nodes"].take();
    let shown =
        |key: &str| json!(Vec::from_iter(nodes().as_array().unwrap().iter().map(|node| node[key].clone())));
    assert_eq!([shown("state"), shown("sandboxes")], [json!(["live", "live"]), json!([1, 0])]);
    assert_eq!(shown("setup")[0], shown("setup")[1]);
    second.signal(Signal::TERM);
    wait_until("it drains", || shown("state") == json!(["live", "draining"]));
    drop(_job);
    second.wait();
    assert_eq!(shown("state"), json!(["live"]));
}

#[test]
fn a_node_works_on_the_next_releases_schema_unless_that_says_otherwise() {
    let Some(cluster) = Backends::if_installed() else { return };
    let old = cluster.node("", &both(""));
    let sandbox = old.client("acme").sandbox(json!({}));
    let added = ["nodes", "tenants", "grants", "sandboxes", "objects", "jobs"]
        .map(|table| format!("ALTER TABLE {table} ADD added int DEFAULT 0;"));
    cluster.sql(&format!("{} INSERT INTO migrations VALUES (2, 1)", added.concat()));
    for node in [&old, &cluster.node("", &both(""))] {
        let acme = node.client("acme");
        assert_eq!(acme.ended(&acme.submit(sh("true")))["state"], "finished");
        acme.exec(&acme.sandbox(json!({"snapshot": acme.save(&sandbox).id()})), sh("true")).stdout();
    }
    cluster.sql("INSERT INTO migrations VALUES (3, 2)");
    let mut too_old = cluster.prepared_node("", &both(""));
    assert!(too_old.try_launch(too_old.serve()).is_err() && too_old.log().contains("schema is version 3"));
}

fn copy_fixture(name: &str, to: &Path) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name);
    assert!(
        Command::new("cp")
            .args(["-r", "--no-preserve=mode"])
            .arg(fixture)
            .arg(to)
            .status()
            .unwrap()
            .success()
    );
    if support::is_root() {
        let user =
            nix::unistd::User::from_name("stockade").unwrap().map_or(0x7000_ffff, |user| user.uid.as_raw());
        assert!(Command::new("chown").args(["-R", &user.to_string()]).arg(to).status().unwrap().success());
    }
}

/// What `service/state-2` holds.
fn assert_has_the_fixture(node: &Server) {
    let acme = node.client("acme");
    let usage = acme.get("/v1/usage").json(200);
    assert!(usage["runs"].as_u64() >= Some(3) && usage["stored_bytes"]["blobs"] == 4096, "{usage}");
    let [sandbox, snapshot] = ["sandboxes", "snapshots"].map(|kind| acme.list(kind).remove(0));
    let look = |sandbox: &str| acme.exec(sandbox, sh("cat kept; echo $NAME")).stdout();
    assert_eq!(look(&format!("/v1/sandboxes/{sandbox}")), "parked\nvalue\n");
    assert_eq!(look(&acme.sandbox(json!({"snapshot": snapshot}))), "saved\n\n");
    let jobs: [_; 4] = acme.list("jobs").try_into().unwrap();
    let [_, judge, _, run] = jobs.map(|id| acme.ended(&format!("/v1/jobs/{id}")));
    assert_eq!([&judge["result"]["verdict"], &run["result"]["stdout"]], ["accepted", "finished\n"]);
    assert!(
        acme.header("Idempotency-Key: first")
            .submit(sh("echo finished"))
            .ends_with(run["id"].as_str().unwrap())
    );
}

#[test]
fn a_hosts_state_is_imported_once_and_not_while_it_runs() {
    let Some(cluster) = Backends::if_installed() else { return };
    let node = cluster.node("", &both(""));
    let import = |folder: &Path| node.cluster_command(&["import", folder.to_str().unwrap()]);
    let counts = |snapshots, blobs, sandboxes, jobs| {
        (true, json!({"snapshots": snapshots, "blobs": blobs, "sandboxes": sandboxes, "jobs": jobs}))
    };
    let folder = node.path("host");
    copy_fixture("service/state-2", &folder);
    assert_eq!(import(&folder), counts(1, 1, 1, 4));
    assert_has_the_fixture(&node);
    let acme = node.client("acme");
    acme.delete(&format!("/v1/snapshots/{}", acme.list("snapshots")[0])).is(204);
    assert_eq!((import(&folder), acme.list("snapshots").len()), (counts(0, 0, 0, 0), 0));

    copy_fixture("service/state-1", &node.path("older"));
    assert_eq!(import(&node.path("older")), counts(2, 0, 0, 0));
    let mut running = setup::prepared();
    let serve = running.configure(&both("")).serve();
    running.launch(serve);
    for (folder, why) in [(running.state(), "Stop it first"), (node.path("absent"), "not a state folder")] {
        let (is_done, answer) = import(&folder);
        assert!(!is_done && answer.to_string().contains(why), "{answer}");
    }
}

/// `cluster-1` is `service/state-2`, as the first schema has it.
#[test]
fn a_cluster_of_schema_1_opens_whole() {
    let Some(cluster) = Backends::if_installed() else { return };
    let folder = support::public_folder();
    let store = folder.path().join("store");
    copy_fixture("cluster/cluster-1/store", &store);
    let schema = include_str!("../../src/service/cluster/migrations/1.sql");
    // A hash of its statements, since a database that has run them will not run them again.
    let statements = String::from_iter(schema.lines().filter(|line| !line.trim_start().starts_with("--")));
    assert_eq!(
        crate::harness::hash_of(&statements),
        include_str!("cluster-1/schema.sha256").trim(),
        "add a migration instead"
    );
    cluster.sql("CREATE TABLE migrations (version bigint PRIMARY KEY, oldest_compatible bigint NOT NULL); INSERT INTO migrations VALUES (1, 1)");
    cluster.sql(&format!("\n{schema}{}", include_str!("cluster-1/rows.sql")));
    assert_has_the_fixture(&cluster.node(&format!("storage.url = 'file://{}'", store.display()), &both("")));
}

#[test]
fn a_node_that_differs_from_the_others_is_found_before_it_takes_work() {
    let Some(cluster) = Backends::if_installed() else { return };
    let first = cluster.node("", &both(""));
    for address in [cluster.sql("SELECT address FROM nodes"), first.address().into()] {
        let mut copy = cluster.prepared_node(&format!("cluster.advertise = '{address}'"), &both(""));
        assert!(
            copy.try_launch(copy.serve()).is_err() && copy.log().contains("something else answers"),
            "{}",
            copy.log()
        );
    }
    assert_eq!(cluster.sql("SELECT count(*) FROM nodes"), "1");
    let other = cluster.prepared_node("storage.url = 's3://stockade/other'", &both(""));
    let check = other.serve().args(["--check", "--config"]).arg(other.path("config.toml")).output().unwrap();
    assert!(String::from_utf8_lossy(&check.stderr).contains("has another"), "{check:?}");
}
