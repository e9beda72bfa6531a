//! `stockade mcp`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, ValueHint};
use stockade::{Policy, Result};

use crate::cli::options::{HostOptions, PolicyOptions};
use crate::cli::signals::Signals;
use crate::cli::{progress, variables};
use crate::console::bad_request;
use crate::flags::PublishedPort;
use crate::logging::{LogLevel, LogOptions};
use crate::mcp::Server;

#[derive(Args)]
pub struct Mcp {
    /// Install a package from pip first, such as pandas or numpy==2.*
    #[arg(long, value_name = "SPEC")]
    package: Vec<String>,
    /// Set a variable for every command, to your own value if you give none
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// Let this host reach a port in the sandbox, at 127.0.0.1:HOST_PORT or at a free port
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    publish: Vec<PublishedPort>,
    /// Save the sandbox's files here when the connection ends, and start from them the next time
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    state_dir: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    log: LogOptions,
}

impl Mcp {
    pub async fn execute(self) -> Result<u8> {
        self.log.install(LogLevel::Warn)?;
        let policy = self.env.iter().try_fold(self.policy.load()?, set_variable)?;
        let has_work_to_save = self.state_dir.is_some() || policy.has_review();
        let stockade = self.host.builder().build().await?;
        let served = async {
            progress::pull_ahead(&stockade, &policy).await?;
            let policy = match self.package.is_empty() {
                true => policy,
                false => stockade.install(&policy, "python", self.package).await?,
            };
            let server =
                Server::start(stockade.clone(), policy, self.publish, self.state_dir.as_deref()).await?;
            // Clients end a server with SIGTERM too, and the work has to be saved first.
            let Some(mut signals) = has_work_to_save.then(Signals::watch).transpose()? else {
                return server.serve(std::future::pending()).await.map(|()| 0);
            };
            server.serve(signals.next()).await?;
            Ok(signals.status().unwrap_or(0))
        };
        let served = served.await;
        stockade.shutdown().await;
        served
    }
}

fn set_variable(policy: Policy, variable: &OsString) -> Result<Policy> {
    let (name, value) = variables::resolve(variable)?;
    let not_text = || bad_request(format!("{name:?} or its value is not UTF-8")).with_field("--env");
    let (name, value) = name.to_str().zip(value.to_str()).ok_or_else(not_text)?;
    Ok(policy.env(name, value))
}
