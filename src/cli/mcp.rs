//! `stockade mcp`.

use clap::Args;
use stockade::Result;

use crate::cli::options::{HostOptions, PolicyOptions};
use crate::logging::{LogLevel, LogOptions};

#[derive(Args)]
pub struct Mcp {
    /// Install a package from pip first, such as pandas or numpy==2.*
    #[arg(long, value_name = "SPEC")]
    package: Vec<String>,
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
        let policy = self.policy.load()?;
        let stockade = self.host.builder().build().await?;
        let served = async {
            let policy = match self.package.is_empty() {
                true => policy,
                false => stockade.install(&policy, "python", self.package).await?,
            };
            crate::mcp::serve(stockade.clone(), policy).await
        };
        let served = served.await;
        stockade.shutdown().await;
        served.map(|()| 0)
    }
}
