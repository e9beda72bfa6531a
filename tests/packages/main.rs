//! Packages, from indexes that the tests start on loopback and from local feeds.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../service/client.rs"]
mod client;
#[allow(dead_code)]
#[path = "../cli/harness.rs"]
mod command;
#[path = "../service/harness.rs"]
mod harness;

mod devbox;
mod guards;
mod index;
mod managers;
mod registries;
mod service;

use std::process::Command;

use command::Scene;
use stockade::Stockade;

const GREET: &str = "import greeter; greeter.main()";

impl Scene {
    /// `stockade WORDS` with this folder as its home, and none of the host's package settings.
    fn at_home(&self, words: &str) -> Command {
        let mut command = self.command(words);
        command.env_clear().env("HOME", self.path("")).env("npm_config_globalconfig", "/dev/null");
        let kept =
            ["PATH", "DOTNET_ROOT"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.envs(kept);
        command
    }

    async fn stockade(&self) -> Stockade {
        support::builder().package_cache(self.path(".cache/stockade")).build().await.unwrap()
    }

    /// The names in the cache, without the locks.
    fn sets(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(".cache/stockade/packages-1")).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| !name.ends_with(".lock")).collect()
    }
}
