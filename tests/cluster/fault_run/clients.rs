//! The clients of a fault run. Each request goes to any node, and may get no answer.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, RwLock};
use std::thread::{Scope, sleep};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::history::{History, MAX_SANDBOXES, MAX_SNAPSHOT_BYTES};
use crate::client::{Answer, Client, sh};
use crate::harness::key_of;
use crate::support::wait_until;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// For each tenant.
const JOBS_IN_FLIGHT: usize = 12;

pub struct Clients {
    pub addresses: RwLock<[String; 3]>,
    pub history: Mutex<History>,
    pub is_over: AtomicBool,
}

/// One tenant's way to the cluster.
struct Caller<'a> {
    clients: &'a Clients,
    tenant: &'static str,
    random: Rng,
    /// A load balancer would keep away from a node that has just failed, too.
    avoided: Option<(usize, std::time::Instant)>,
}

type Role<'a> = fn(&mut Caller<'a>);

fn timed(number: u64) -> Value {
    // A few longer ones in a row, so that the tenant reaches its cap however slowly commands start.
    let seconds = if number % 64 >= 58 { 0.4 } else { 0.02 };
    json!({"command": ["bash", "-c", format!("echo {number} $SRANDOM $EPOCHREALTIME; read -t {seconds} <> <(:); echo $EPOCHREALTIME")]})
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

impl Clients {
    pub fn start<'a>(&'a self, scope: &'a Scope<'a, '_>, random: &mut Rng) {
        let roles: [(&str, Role<'a>); 9] = [
            ("acme", Caller::submit_jobs),
            ("bolt", Caller::submit_jobs),
            ("acme", Caller::run_commands),
            ("bolt", Caller::run_commands),
            ("saver", Caller::write_and_save),
            ("saver", Caller::write_and_save),
            ("saver", Caller::write_and_save),
            ("greedy", Caller::press_on_quotas),
            ("greedy", Caller::press_on_quotas),
        ];
        for (tenant, role) in roles {
            let mut caller = self.caller(tenant, random.fork());
            scope.spawn(move || role(&mut caller));
        }
    }

    /// Once all faults are over.
    pub fn read_everything_again(&self) {
        let jobs = Vec::from_iter(self.seen().jobs.keys().cloned());
        for (tenant, id) in jobs {
            let mut caller = self.caller(tenant, Rng::new());
            wait_until("the job has ended", || caller.read_job(&id));
        }
        let (mut saver, snapshots) = (self.caller("saver", Rng::new()), self.seen().snapshots.clone());
        for (id, lines) in snapshots {
            let (status, made) = saver.insist("POST", "/v1/sandboxes", &json!({"snapshot": id}));
            if status != 201 {
                self.seen().findings.push(format!("snapshot {id} was lost: {made}"));
                continue;
            }
            let sandbox = format!("/v1/sandboxes/{}", text(&made["id"]));
            saver.expect_lines(
                &id,
                &lines,
                &saver.copy().insist("POST", &format!("{sandbox}/exec"), &sh("cat lines")).1,
            );
            saver.insist("DELETE", &sandbox, &json!({}));
        }
        let lost = self.seen().lost_sandboxes.clone();
        for (sandbox, address) in
            lost.iter().flat_map(|it| self.addresses.read().unwrap().clone().map(|address| (it, address)))
        {
            if saver.client(&address).get(sandbox).status != 410 {
                self.seen().findings.push(format!("{sandbox} was lost, and {address} does not say so"));
            }
        }
    }

    fn caller(&self, tenant: &'static str, random: Rng) -> Caller<'_> {
        Caller { clients: self, tenant, random, avoided: None }
    }

    fn seen(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }
}

impl Caller<'_> {
    fn copy(&self) -> Caller<'_> {
        self.clients.caller(self.tenant, Rng::new())
    }

    fn client(&self, address: &str) -> Client {
        Client::at(address).header(&format!("Authorization: Bearer {}", key_of(self.tenant)))
    }

    fn goes_on(&self) -> bool {
        !self.clients.is_over.load(Ordering::Relaxed)
    }

    /// `None` if it may or may not have taken effect.
    fn send(&mut self, method: &str, path: &str, body: &Value, header: Option<&str>) -> Option<(u16, Value)> {
        let avoided =
            self.avoided.filter(|(_, since)| since.elapsed() < ANSWER_TIMEOUT).map(|(node, _)| node);
        let node = self.random.choice(Vec::from_iter((0..3).filter(|node| Some(*node) != avoided))).unwrap();
        let client = self.client(&self.clients.addresses.read().unwrap()[node]);
        let stream = header.into_iter().fold(client, |it, header| it.header(header)).try_open(
            method,
            path,
            body.to_string(),
        );
        let answer = stream.and_then(|stream| {
            stream.set_read_timeout(Some(ANSWER_TIMEOUT)).ok().and_then(|()| Answer::try_read(stream))
        });
        let Some(answer) = answer.filter(|answer| answer.status != 503) else {
            self.avoided = Some((node, std::time::Instant::now()));
            sleep(Duration::from_millis(50));
            return None;
        };
        if answer.status >= 500 {
            self.clients.seen().findings.push(format!("{method} {path}: {}", answer.text()));
        }
        self.clients.seen().refusals += usize::from(answer.status == 429);
        Some((answer.status, serde_json::from_slice(&answer.body).unwrap_or_default()))
    }

    fn insist(&mut self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let mut answer = None;
        wait_until(path, || self.send(method, path, body, None).map(|it| answer = Some(it)).is_some());
        answer.unwrap()
    }

    /// Returns whether it has ended or is gone.
    fn read_job(&mut self, id: &str) -> bool {
        let Some((_, job)) = self.send("GET", &format!("/v1/jobs/{id}"), &json!({}), None) else {
            return false;
        };
        let has_ended = job["state"] != "queued" && job["state"] != "running";
        self.clients
            .seen()
            .jobs
            .get_mut(&(self.tenant, id.into()))
            .unwrap()
            .1
            .extend(has_ended.then_some(job));
        has_ended
    }

    fn submit_jobs(&mut self) {
        let (mut waiting, mut number) = (VecDeque::new(), 0);
        while self.goes_on() {
            if waiting.len() < JOBS_IN_FLIGHT {
                // One with no answer is sent again with the same key.
                let key = format!("Idempotency-Key: {number}");
                if let Some((202, job)) =
                    self.send("POST", "/v1/jobs", &json!({"run": timed(number)}), Some(&key))
                {
                    self.clients.seen().jobs.insert((self.tenant, text(&job["id"])), (number, Vec::new()));
                    waiting.push_back(text(&job["id"]));
                    number += 1;
                }
            } else if let Some(id) = waiting.pop_front().filter(|id| !self.read_job(id)) {
                waiting.push_back(id);
                sleep(Duration::from_millis(10));
            }
        }
    }

    fn run_commands(&mut self) {
        while self.goes_on() {
            if let Some((200, result)) = self.send("POST", "/v1/run", &timed(0), None) {
                self.clients.seen().runs.push((self.tenant, text(&result["stdout"])));
            }
            sleep(Duration::from_millis(50));
        }
    }

    fn expect_lines(&self, what: &str, acknowledged: &BTreeSet<String>, result: &Value) {
        let found =
            BTreeSet::from_iter(result["stdout"].as_str().unwrap_or_default().lines().map(str::to_owned));
        if let Some(line) = acknowledged.difference(&found).next() {
            self.clients
                .seen()
                .findings
                .push(format!("{what} lacks the line {line}: it had two owners, or was rolled back"));
        }
    }

    /// Each line that was acknowledged must be there in every later answer, whichever node gives it.
    fn write_and_save(&mut self) {
        let (mut sandbox, mut lines, mut last_snapshot, mut unsure_saves) =
            (None::<String>, BTreeSet::new(), None::<String>, 0);
        while self.goes_on() {
            sleep(Duration::from_millis(50));
            let Some(path) = sandbox.clone() else {
                if let Some((201, made)) =
                    self.send("POST", "/v1/sandboxes", &json!({"snapshot": last_snapshot}), None)
                {
                    sandbox = Some(format!("/v1/sandboxes/{}", text(&made["id"])));
                    lines = last_snapshot
                        .as_ref()
                        .map(|id| self.clients.seen().snapshots[id].clone())
                        .unwrap_or_default();
                }
                continue;
            };
            let (line, is_save) =
                (self.random.u64(..).to_string(), self.random.u8(..8) == 0 && !lines.is_empty());
            let answer = match is_save {
                true => self.send("POST", &format!("{path}/snapshots"), &json!({}), None),
                false => self.send(
                    "POST",
                    &format!("{path}/exec"),
                    &sh(format!("echo {line} >> lines; cat lines")),
                    None,
                ),
            };
            match answer {
                None => unsure_saves += usize::from(is_save),
                Some((201, saved)) => {
                    self.clients
                        .seen()
                        .snapshots
                        .insert(last_snapshot.insert(text(&saved["id"])).clone(), lines.clone());
                    unsure_saves = 0;
                }
                Some((200, result)) if result["exit_code"] == 0 => {
                    lines.insert(line);
                    self.expect_lines(&path, &lines, &result);
                    self.clients.seen().moves +=
                        usize::from(result["notes"].to_string().contains("restarted"));
                }
                Some((200 | 429, _)) => {}
                Some((status, error)) => {
                    if status != 410
                        || unsure_saves == 0 && error["error"]["last_snapshot"] != json!(last_snapshot)
                    {
                        self.clients
                            .seen()
                            .findings
                            .push(format!("{path}, last saved as {last_snapshot:?}: {status} {error}"));
                    }
                    self.clients.seen().lost_sandboxes.extend(sandbox.take());
                }
            }
        }
    }

    fn press_on_quotas(&mut self) {
        while self.goes_on() {
            sleep(Duration::from_millis(100));
            self.send("POST", "/v1/sandboxes", &json!({}), None);
            let [Some(sandboxes), Some(snapshots)] = ["sandboxes", "snapshots"].map(|kind| {
                self.send("GET", &format!("/v1/{kind}"), &json!({}), None)
                    .and_then(|(_, all)| all[kind].as_array().cloned())
            }) else {
                continue;
            };
            let bytes: u64 = snapshots.iter().map(|it| it["size"].as_u64().unwrap()).sum();
            if sandboxes.len() > MAX_SANDBOXES || bytes > MAX_SNAPSHOT_BYTES {
                self.clients
                    .seen()
                    .findings
                    .push(format!("over a quota: {} sandboxes, {bytes} bytes", sandboxes.len()));
            }
            if let Some(sandbox) =
                self.random.choice(&sandboxes).map(|it| format!("/v1/sandboxes/{}", text(&it["id"])))
            {
                self.send("POST", &format!("{sandbox}/exec"), &sh("head -c 20K /dev/urandom > noise"), None);
                self.send("POST", &format!("{sandbox}/snapshots"), &json!({}), None);
            }
            let (kind, all) =
                if self.random.bool() { ("sandboxes", sandboxes) } else { ("snapshots", snapshots) };
            if let Some(one) = self.random.choice(all) {
                self.send("DELETE", &format!("/v1/{kind}/{}", text(&one["id"])), &json!({}), None);
            }
        }
    }
}
