//! `stockade serve` under the files in `packaging/`, installed as the manual says.

use rustix::process::Signal;
use serde_json::json;
use support::process;

use super::*;

const CONFIG: &str = "/etc/stockade/config.toml";
const CGROUP: &str = "/sys/fs/cgroup/system.slice/stockade.service";

fn shell(script: &str) -> String {
    require_guest();
    let out = Command::new("sh").args(["-ec", script]).output().unwrap();
    let journal = || Command::new("journalctl").args(["-n", "30"]).output();
    assert!(out.status.success(), "{script}: {out:?}\n{:?}", journal());
    String::from_utf8(out.stdout).unwrap().trim().into()
}

fn property(name: &str) -> String {
    shell(&format!("systemctl show --value --property={name} stockade"))
}

fn install() {
    shell(&format!(
        "mount -t tmpfs -o mode=755 bin /usr/local/bin
         install {STOCKADE} /usr/local/bin/"
    ));
    let manual = include_str!("../../docs/guides/service.md");
    let steps = manual.split("```").find(|block| block.contains("systemd-sysusers")).unwrap();
    shell(steps.strip_prefix("sh\n").unwrap());
}

/// Makes a key the tenant's only one.
fn rotate_key() -> String {
    let (_, made) = json(&mut command(&[], "keygen --json"));
    let sample = include_str!("../../packaging/config.toml");
    fs::write(CONFIG, sample.replace("[]", &format!("[{}]", made["key_sha256"]))).unwrap();
    shell("systemctl reload stockade");
    let key = made["key"].as_str().unwrap().to_owned();
    support::wait_until("the key is known", || is_known(&key));
    key
}

fn curl(key: &str, path: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-s", "-H", &format!("Authorization: Bearer {key}"), &format!("http://127.0.0.1:7878{path}")]);
    curl
}

fn is_known(key: &str) -> bool {
    json(&mut curl(key, "/v1/sandboxes")).1["error"]["code"] != "unauthorized"
}

fn post(key: &str, path: &str, body: Value) -> Value {
    json(curl(key, path).args(["-d", &body.to_string()])).1
}

fn reserved_mib(key: &str) -> u64 {
    let metrics = String::from_utf8(curl(key, "/metrics").output().unwrap().stdout).unwrap();
    let bytes = metrics.lines().find_map(|line| line.strip_prefix("stockade_memory_reserved_bytes "));
    bytes.unwrap().parse::<u64>().unwrap() >> 20
}

/// A request whose guest has started, and sleeps until it is killed.
fn sleeping(key: &str, route: &str) -> (Child, Sleeper) {
    let sleeper = Sleeper::new();
    let job = json!({"command": ["sh", "-c", format!("{sleeper}; echo woke")]}).to_string();
    let client = curl(key, route).args(["-d", &job]).stdout(Stdio::piped()).spawn().unwrap();
    support::wait_until("the guest sleeps", || sleeper.count() == 1);
    (client, sleeper)
}

/// One test, because there is one unit.
#[test]
fn the_unit_serves_reloads_restarts_and_drains() {
    install();
    let front: u32 = property("MainPID").parse().unwrap();
    let user = shell("id -u stockade");
    assert!(user != "0" && process::status(front, "Uid").unwrap().split_whitespace().all(|uid| uid == user));
    assert_eq!(process::status(front, "CapPrm").unwrap(), "0000000000000000");

    let old_key = rotate_key();
    let key = rotate_key();
    assert!(!is_known(&old_key));
    let out = post(&key, "/v1/run", json!({"language": "python", "code": "print(6 * 7)"}));
    assert!(out["stdout"] == "42\n" && out["enforced"]["cgroup"] == "v2", "{out}");
    let out = post(&key, "/v1/run", json!({"command": ["sh", "-c", HOG], "limits": {"memory": "16M"}}));
    assert_eq!(out["status"], "memory_limit", "{out}");

    let sandbox =
        |body| format!("/v1/sandboxes/{}", post(&key, "/v1/sandboxes", body)["id"].as_str().unwrap());
    let exec = |sandbox: &str, script: &str| {
        post(&key, &format!("{sandbox}/exec"), json!({"command": ["sh", "-c", script]}))["stdout"].take()
    };
    let first = sandbox(json!({}));
    assert_eq!(reserved_mib(&key), 0);
    exec(&first, "head -c 20M /dev/zero > held");
    let held = reserved_mib(&key);
    assert!((20..24).contains(&held), "{held} MiB");
    let snapshot = post(&key, &format!("{first}/snapshots"), json!({}))["id"].take();

    let (mut client, sleeper) = sleeping(&key, "/v1/run");
    let guest = cgroup_of(sleeper.pids()[0]);
    let group = Path::new(CGROUP).join(guest.strip_prefix(CGROUP).unwrap().iter().next().unwrap());
    assert!(group.join("cpu.weight").exists());
    let (mut other_client, other) = sleeping(&key, &format!("{first}/exec"));
    assert!(cgroup_of(other.pids()[0]).starts_with(&group), "the tenant's two sandboxes share {group:?}");

    process::signal(process::children(front)[0], Signal::KILL);
    client.wait().and(other_client.wait()).unwrap();
    support::wait_until("systemd has restarted it", || {
        property("NRestarts") == "1" && property("ActiveState") == "active"
    });
    assert!(sleeper.count() == 0 && !group.exists());
    assert_eq!(exec(&sandbox(json!({"snapshot": snapshot})), "wc -c < held"), "20971520\n");

    let (client, sleeper) = sleeping(&key, "/v1/run");
    shell("systemctl stop --no-block stockade");
    support::wait_until("it drains", || json(&mut curl(&key, "/readyz")).1["error"]["code"] == "unavailable");
    process::signal(sleeper.pids()[0], Signal::KILL);
    let out: Value = serde_json::from_slice(&client.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(out["stdout"], "woke\n", "{out}");
    support::wait_until("it has stopped", || property("ActiveState") != "deactivating");
    assert_eq!([property("ActiveState"), property("Result")], ["inactive", "success"]);
    assert!(!Path::new(CGROUP).exists());
}
