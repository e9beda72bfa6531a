//! Answers the proxy's requests: it connects to what the policy allows, gives out a host's secrets, and keeps the counts.
//!
//! It reads none of a guest's bytes, and trusts nothing that the proxy sends.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io};

use tokio::io::Interest;

use super::counts::Counts;
use super::lock;
use super::route::Router;
use crate::host::LoadedSecret;
use crate::jail::register_fd;
use crate::policy::network::Target;
use crate::wire::Channel;
use crate::worker::proxy::protocol::{Opened, Request, SecretValue, SecretValues, Traffic};
use crate::worker::proxy::{MAX_CAUSE, ProxyError};

/// The broker's CPU time is charged to no sandbox, so it answers one request in this time.
const REQUEST_INTERVAL: Duration = Duration::from_micros(500);
/// How far the requests may run ahead of that rate.
const BURST: Duration = Duration::from_secs(1);
/// For each host.
const MAX_FORMER_VALUES: usize = 8;

#[derive(Debug)]
pub(super) struct Broker {
    pub router: Router,
    pub secrets: Arc<[LoadedSecret]>,
    pub counts: Mutex<Counts>,
    given: Mutex<GivenValues>,
    /// GCRA's theoretical arrival time.
    paid_until: Mutex<Instant>,
}

impl Broker {
    pub fn new(router: Router, secrets: Arc<[LoadedSecret]>) -> Self {
        Self {
            router,
            secrets,
            counts: Mutex::default(),
            given: Mutex::default(),
            paid_until: Instant::now().into(),
        }
    }

    /// For one of the guest's connections, until the proxy has closed it.
    pub async fn serve(&self, requests: Channel) -> io::Result<()> {
        let requests = register_fd(requests, Interest::READABLE)?;
        let (channel, mut opened) = (requests.get_ref(), None);
        while let Some(received) = requests.async_io(Interest::READABLE, Channel::try_receive).await? {
            drop(received.fds);
            self.throttle().await;
            match received.message {
                Request::Open(target, traffic) => {
                    opened = self.open(&target, traffic, channel).await?.then(|| target.canonical());
                }
                Request::Refused(name, reason) if is_printable(&name) => {
                    lock(&self.counts).refuse(&name, reason);
                    channel.send(&(), &[])?;
                }
                Request::Secrets { used } if let Some(target) = &opened => {
                    channel.send(&self.secrets_of(target, &used), &[])?;
                }
                _ => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    async fn throttle(&self) {
        let due = {
            let (now, mut paid_until) = (Instant::now(), lock(&self.paid_until));
            *paid_until = now.max(*paid_until) + REQUEST_INTERVAL;
            (*paid_until - now).saturating_sub(BURST)
        };
        if !due.is_zero() {
            tokio::time::sleep(due).await;
        }
    }

    /// Returns whether the proxy got a socket.
    async fn open(&self, target: &Target, traffic: Traffic, proxy: &Channel) -> io::Result<bool> {
        match self.router.open(target, traffic).await {
            Ok((stream, proxy_credentials)) => proxy
                .send(&Ok::<_, ProxyError>(Opened { proxy_credentials }), &[stream.as_fd()])
                .map(|()| true),
            // The proxy reports a refusal with its own.
            Err(error) => proxy.send(&Err::<Opened, _>(error), &[]).map(|()| false),
        }
    }

    fn secrets_of(&self, target: &Target, used: &[String]) -> SecretValues {
        let own = self.secrets.iter().filter(|loaded| loaded.secret.hosts.contains(target));
        let values = Vec::from_iter(own.filter_map(|loaded| {
            Some(SecretValue { name: loaded.name.clone(), value: loaded.provider.0(&target.to_string())? })
        }));
        let mut counts = lock(&self.counts);
        values
            .iter()
            .filter(|secret| used.contains(&secret.name))
            .for_each(|secret| counts.use_secret(&secret.name));
        let given = lock(&self.given).add(target, &values);
        SecretValues { current: values, given }
    }
}

/// The latest values that each host's secrets have had in this sandbox.
#[derive(Default)]
struct GivenValues(HashMap<String, Vec<String>>);

impl GivenValues {
    fn add(&mut self, target: &Target, current: &[SecretValue]) -> Vec<String> {
        let given = self.0.entry(target.to_string()).or_default();
        given.retain(|value| current.iter().all(|secret| secret.value != *value));
        given.drain(..given.len().saturating_sub(MAX_FORMER_VALUES));
        given.extend(current.iter().map(|secret| secret.value.clone()));
        given.clone()
    }
}

impl fmt::Debug for GivenValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

fn is_printable(name: &str) -> bool {
    name.len() <= MAX_CAUSE && name.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
}
