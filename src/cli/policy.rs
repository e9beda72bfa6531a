//! `stockade policy`.

use std::ffi::OsString;

use clap::{Args, Subcommand, ValueHint};
use stockade::{Error, ErrorCode, Language, Policy, Result};

use crate::cli::options::{LanguageOptions, PolicyOptions};
use crate::console::{self, StdStream};

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Print a policy in full, with what it extends and the options merged in
    Show(PolicyArgs),
    /// Find what would keep a policy from being used on this host
    Check {
        #[command(flatten)]
        args: PolicyArgs,
        #[command(flatten)]
        languages: LanguageOptions,
    },
}

#[derive(Args)]
pub struct PolicyArgs {
    /// The same as --policy
    #[arg(value_name = "NAME|FILE", value_hint = ValueHint::FilePath, conflicts_with = "policy")]
    name: Option<OsString>,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: PolicyOptions,
}

impl PolicyCommand {
    pub fn wants_json(&self) -> bool {
        let (Self::Show(args) | Self::Check { args, .. }) = self;
        args.json
    }

    pub fn execute(self) -> Result<u8> {
        let json = self.wants_json();
        let answer = match self {
            Self::Show(args) if json => console::json_line(&args.load()?)?,
            Self::Show(args) => args.load()?.to_string(),
            Self::Check { args, languages } => {
                let policy = args.load()?;
                policy.check()?;
                check_toolchains(&policy, &languages.builder().defined_languages()?)?;
                if json { "{\"ok\":true}\n" } else { "The policy is valid.\n" }.into()
            }
        };
        console::print_result(StdStream::Stdout, answer, 0)
    }
}

/// `Policy::check` does not know the host's languages, so the toolchains that a policy names are checked
/// here.
fn check_toolchains(policy: &Policy, languages: &[Language]) -> Result<()> {
    let document = serde_json::json!(policy);
    let names = document["filesystem"]["toolchains"].as_array().into_iter().flatten();
    for name in names.filter_map(|name| name.as_str()).filter(|name| *name != "*") {
        let is_wanted = |known: &str| known.eq_ignore_ascii_case(name);
        let by_name = languages.iter().find(|language| is_wanted(language.name()));
        let by_alias = || languages.iter().find(|language| language.aliases().iter().any(|it| is_wanted(it)));
        let unknown = || {
            Error::new(ErrorCode::LanguageUnavailable, format!("there is no language {name:?}"))
                .with_field("toolchains")
                .with_hint("`stockade languages` lists them")
        };
        by_name.or_else(by_alias).ok_or_else(unknown)?.locate()?;
    }
    Ok(())
}

impl PolicyArgs {
    fn load(mut self) -> Result<Policy> {
        self.options.policy = self.name.or(self.options.policy);
        self.options.load()
    }
}
