//! The groups of options that several subcommands share.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum, ValueHint};
use stockade::{Builder, Error, Layer, Limits, Policy, Result, Stockade};

use crate::console::bad_request;
use crate::flags::limit_flag;

#[derive(Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyOptions {
    /// default, strict, agent, devbox, build, container or a TOML file. The options below change it
    #[arg(long, value_name = "NAME|FILE", value_hint = ValueHint::FilePath)]
    pub policy: Option<OsString>,
    /// Use this image as the root: a registry's, oci:DIR[:TAG] or docker-archive:FILE[:TAG]
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// The user in the image, in place of its USER. root can install packages there
    #[arg(long, value_name = "NAME|UID")]
    pub user: Option<String>,
    /// Wall time, such as 30s, 5m or unlimited
    #[arg(long, value_name = "TIME", allow_negative_numbers = true)]
    pub timeout: Option<String>,
    /// CPU time of all processes together, such as 5s
    #[arg(long, value_name = "TIME", allow_negative_numbers = true)]
    cpu_time: Option<String>,
    /// How many CPUs' worth of time may be used at once, such as 1.5
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cpus: Option<String>,
    /// Memory, with the files that the program writes, such as 512MiB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    memory: Option<String>,
    /// The stack of each process, such as 256MiB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    stack: Option<String>,
    /// Room for the sandbox's own files, such as 256MiB
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    disk: Option<String>,
    /// Processes and threads at once
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    processes: Option<String>,
    /// Keep only this much of each output stream: its start and its end
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    pub output_limit: Option<String>,
    /// Show a host path read-only, at the same path or at AT
    #[arg(long, value_name = "PATH[:AT]", value_hint = ValueHint::AnyPath)]
    ro: Vec<OsString>,
    /// Like --ro, and the program can change what is there
    #[arg(long, value_name = "PATH[:AT]", value_hint = ValueHint::AnyPath)]
    rw: Vec<OsString>,
    /// Like --rw for a folder, but the writes are held back until you apply them with `stockade changes`
    #[arg(long, value_name = "PATH[:AT]", value_hint = ValueHint::DirPath)]
    review: Vec<OsString>,
    /// Let the program reach a name, *.suffix, address or * for any public one, on ports 80 and 443 or on PORT
    #[arg(long, value_name = "HOST[:PORT]", value_hint = ValueHint::Hostname)]
    pub allow_host: Vec<String>,
    /// Like --allow-host, and the name may resolve to a private address
    #[arg(long, value_name = "HOST[:PORT]", value_hint = ValueHint::Hostname)]
    allow_private_host: Vec<String>,
    /// Let the program's own pip, uv, npm and cargo download from the indexes that --package uses
    #[arg(long)]
    allow_registries: bool,
    /// Let the program use your variable NAME as a key for HOST, and see only a placeholder. It allows HOST too
    #[arg(long, value_name = "NAME@HOST[:PORT]")]
    secret: Vec<String>,
}

impl PolicyOptions {
    pub fn load(&self) -> Result<Policy> {
        Ok(self.without_limits(find_policy(self.policy.as_deref())?)?.limits(self.limits()?))
    }

    /// `policy`, changed by all options but the limits.
    pub fn without_limits(&self, mut policy: Policy) -> Result<Policy> {
        policy = self.image.iter().fold(policy, Policy::image);
        policy = self.user.iter().fold(policy, Policy::user);
        if self.user.is_some() && policy.image_name().is_none() {
            return Err(bad_request("only an image has users")
                .with_field("--user")
                .with_hint("Name one with --image"));
        }
        policy = self.ro.iter().fold(policy, Policy::read);
        policy = self.rw.iter().fold(policy, Policy::write);
        policy = self.review.iter().fold(policy, Policy::review);
        policy = allow_each(policy, &self.allow_host, Policy::allow_host, "--allow-host")?;
        policy =
            allow_each(policy, &self.allow_private_host, Policy::allow_private_host, "--allow-private-host")?;
        if self.allow_registries {
            policy = policy.allow_registries(true);
        }
        super::secrets::add(policy, &self.secret)
    }

    pub fn limits(&self) -> Result<Limits> {
        let given = [
            ("timeout", &self.timeout),
            ("cpu_time", &self.cpu_time),
            ("cpus", &self.cpus),
            ("memory", &self.memory),
            ("stack", &self.stack),
            ("disk", &self.disk),
            ("processes", &self.processes),
            ("output", &self.output_limit),
        ];
        given.into_iter().try_fold(Limits::new(), |limits, (key, value)| match value {
            None => Ok(limits),
            Some(value) => limits.set(key, value).map_err(|error| error.with_field(limit_flag(key))),
        })
    }
}

/// Each host is checked alone, so that an error is known to be the flag's.
pub fn allow_each<'a>(
    policy: Policy,
    hosts: &'a [String],
    allow: fn(Policy, &'a String) -> Policy,
    flag: &str,
) -> Result<Policy> {
    hosts.iter().try_fold(policy, |policy, host| {
        let checked = allow(Policy::default(), host).check();
        let refusal = |error: Error| {
            error.hint().into_iter().fold(bad_request(error.cause()).with_field(flag), Error::with_hint)
        };
        checked.map_err(refusal)?;
        Ok(allow(policy, host))
    })
}

/// A built-in name takes precedence over a file, so that a file beside untrusted code cannot replace
/// `strict`.
pub fn find_policy(given: Option<&OsStr>) -> Result<Policy> {
    let Some(given) = given else { return Ok(Policy::default()) };
    if given.as_bytes().iter().any(|byte| b"/.".contains(byte)) {
        return Policy::load(given);
    }
    Policy::named(&given.to_string_lossy()).map_err(|error| match Path::new(given).is_file() {
        true => error.with_hint("For the file of that name, put ./ in front"),
        false => error,
    })
}

#[derive(Args)]
#[command(next_help_heading = "Host")]
pub struct HostOptions {
    /// Waive landlock, or cgroup and with it the memory limit
    #[arg(long, value_name = "LAYER", hide_possible_values = true, value_delimiter = ',')]
    without: Vec<Waiver>,
    /// Make cgroups beneath this one
    #[arg(long, value_name = "PATH", value_hint = ValueHint::DirPath)]
    cgroup_parent: Option<PathBuf>,
    /// Under root, the host uids that sandboxes get
    #[arg(long, value_name = "FIRST:COUNT", value_parser = uid_range)]
    uid_range: Option<Range<u32>>,
    /// Under root, the host uids that images and their sandboxes get
    #[arg(long, value_name = "FIRST:COUNT", value_parser = uid_range)]
    image_uid_range: Option<Range<u32>>,
    #[command(flatten)]
    languages: LanguageOptions,
}

#[derive(Args)]
pub struct LanguageOptions {
    /// More languages, as in ~/.config/stockade/languages.toml
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    languages: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Waiver {
    #[value(alias = "cgroups")]
    Cgroup,
    Landlock,
}

impl HostOptions {
    pub fn builder(&self) -> Builder {
        self.builder_with_default_parent(None)
    }

    /// `default_parent` is used unless `--cgroup-parent` is given.
    pub fn builder_with_default_parent(&self, default_parent: Option<PathBuf>) -> Builder {
        let mut builder = self.languages.builder().may_move_process(true);
        builder = self.waived().fold(builder, Builder::without);
        builder = default_parent.iter().chain(&self.cgroup_parent).fold(builder, Builder::cgroup_parent);
        builder = self.image_uid_range.iter().cloned().fold(builder, Builder::image_uid_range);
        self.uid_range.iter().cloned().fold(builder, Builder::uid_range)
    }

    pub fn waived(&self) -> impl Iterator<Item = Layer> {
        self.without.iter().map(|waiver| match waiver {
            Waiver::Cgroup => Layer::Cgroup,
            Waiver::Landlock => Layer::Landlock,
        })
    }
}

impl LanguageOptions {
    pub fn builder(&self) -> Builder {
        user_languages_file().iter().chain(&self.languages).fold(Stockade::builder(), Builder::languages)
    }
}

/// Only an absolute folder counts: a relative one would let files beside untrusted code choose mounts.
fn user_languages_file() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let config = named.or_else(|| Some(std::env::home_dir()?.join(".config")))?;
    Some(config.join("stockade/languages.toml")).filter(|file| file.is_absolute() && file.exists())
}

fn uid_range(text: &str) -> Result<Range<u32>, &'static str> {
    let parse = || {
        let (first, count) = text.split_once(':')?;
        let first: u32 = first.parse().ok()?;
        Some(first..first.checked_add(count.parse().ok()?)?)
    };
    parse().ok_or("write two whole numbers whose sum fits in 32 bits, such as 200000:65536")
}
