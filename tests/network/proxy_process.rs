//! The proxy as a process: confined, charged to its sandbox, and gone with the last command.

use stockade::{Command, Limits};

use crate::api::Api;
use crate::secrets::{KEY, policy};
use crate::support::conversation::{expect, tell};
use crate::support::{cgroup, process};
use crate::*;

const CURL: &str = r#"curl -sS -H "Authorization: Bearer $API_KEY" $U"#;

#[tokio::test]
async fn the_proxy_is_a_confined_process_of_the_sandbox_that_ends_with_its_commands() {
    if support::ran_in_own_process() {
        return;
    }
    let api = Api::start(KEY);
    let policy = policy(&api).env("U", api.url("/")).limits(Limits::new().cpus(0.5));
    let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
    let mut child =
        sandbox.spawn(Command::shell(format!("echo ready; read _; {CURL}; read _"))).await.unwrap();
    expect(&mut child, "ready").await;
    let [init] = process::children(process::launcher())[..] else { panic!("there is not one init") };
    let [guest] = process::children(init)[..] else { panic!("a proxy was started before any connection") };
    tell(&child, "\n").await;
    expect(&mut child, "welcome").await;

    let proxy = process::children(init).into_iter().find(|pid| *pid != guest).unwrap();
    for key in ["Uid", "CapEff", "CapBnd", "NoNewPrivs", "Seccomp"] {
        assert_eq!(process::status(proxy, key), process::status(guest, key), "{key}");
    }
    for controller in ["memory", "cpu"] {
        let [own, guests] = [proxy, guest].map(|pid| cgroup::folder_of(pid, controller));
        assert!(own != guests && own.parent() == guests.parent(), "{own:?} {guests:?}");
    }
    assert_eq!(cgroup::cpu_rate(proxy), Some(0.5));
    tell(&child, "\n").await;
    assert!(child.wait().await.unwrap().success());
    support::until("the proxy has ended", || process::children(init).is_empty()).await;
}

#[tokio::test]
async fn a_proxy_that_the_guest_kills_or_stops_is_replaced() {
    let api = Api::start(KEY);
    let script = format!(
        "for signal in KILL STOP; do
            {CURL}; proxy=$(grep -ls '^Name:.stockade' /proc/[0-9]*/status | cut -d/ -f3 | grep -vx 1)
            kill -$signal $proxy; while [ -e /proc/$proxy ]; do sleep 0.01; done
        done; {CURL}"
    );
    let out = support::stockade()
        .await
        .run(&policy(&api), Command::shell(script).env("U", api.url("/")))
        .await
        .unwrap();
    assert_says(&out, &"welcome\n".repeat(3));
    assert_eq!((&*out.stderr.text(), out.secrets[0].uses), ("", 3));
}

#[tokio::test]
async fn clients_that_leave_in_the_middle_of_an_answer_do_not_end_the_proxy() {
    let api = Api::start(KEY);
    let script = format!(
        "proxy() {{ grep -ls '^Name:.stockade' /proc/[0-9]*/status; }}; {CURL}; before=$(proxy)
        head -c 200000 /dev/zero | tr '\\0' a > body
        for _ in $(seq 10); do {CURL}'echo' -N -d @body 2>/dev/null | head -c 1 > /dev/null; done
        {CURL}; [ \"$(proxy)\" = \"$before\" ]"
    );
    let out = support::stockade()
        .await
        .run(&policy(&api), Command::shell(script).env("U", api.url("/")))
        .await
        .unwrap();
    assert_says(&out, &"welcome\n".repeat(2));
}

#[tokio::test]
async fn a_proxy_does_not_keep_an_idle_sandbox_alive() {
    let api = Api::start(KEY);
    let policy = policy(&api).env("U", api.url("/")).idle_timeout(std::time::Duration::from_millis(500));
    let sandbox = support::stockade().await.sandbox(&policy).await.unwrap();
    // The shell waits between its commands, and so keeps the proxy.
    assert_says(&sandbox.shell().run(CURL).await.unwrap(), "welcome\n");
    tokio::time::timeout(support::WAIT_TIMEOUT, sandbox.stopped()).await.unwrap();
}
