//! `stockade policy`.

use std::ffi::OsString;

use clap::{Args, Subcommand, ValueHint};
use stockade::{Policy, Result};

use crate::console::{self, Stream};
use crate::options::PolicyOptions;

#[derive(Subcommand)]
pub enum Action {
    /// Print a policy in full, with what it extends and the options merged in
    Show(Subject),
    /// Find what would keep a policy from being used on this host
    Check(Subject),
}

#[derive(Args)]
pub struct Subject {
    /// The same as --policy
    #[arg(value_name = "NAME|FILE", value_hint = ValueHint::FilePath, conflicts_with = "policy")]
    name: Option<OsString>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: PolicyOptions,
}

impl Action {
    pub fn wants_json(&self) -> bool {
        let (Self::Show(subject) | Self::Check(subject)) = self;
        subject.json
    }

    pub fn perform(self) -> Result<u8> {
        let json = self.wants_json();
        let answer = match self {
            Self::Show(subject) if json => console::json_line(&subject.load()?)?,
            Self::Show(subject) => subject.load()?.to_string(),
            Self::Check(subject) => {
                subject.load()?.check()?;
                if json { "{\"ok\":true}\n" } else { "The policy is valid.\n" }.into()
            }
        };
        console::finish(Stream::Stdout, answer, 0)
    }
}

impl Subject {
    fn load(mut self) -> Result<Policy> {
        self.options.policy = self.name.or(self.options.policy);
        self.options.load()
    }
}
