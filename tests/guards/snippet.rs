//! The format of `snippets/*.toml`, in which each table is one snippet.
//!
//! A snippet aims only at the oracle's canaries, whose places are its variables, and at its own
//! sandbox. It is bounded, and harms nothing with every guard broken. Through its language's file in
//! `prelude/` it announces each attempt and reports what it got: `ok`, an errno or a word of its own.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use stockade::{CgroupVersion, Limit, Status};

use crate::oracle::{Canary, Mode};
use crate::own_image::Entry;

macro_rules! topics {
    ($($topic:literal),*) => { [$(($topic, include_str!(concat!("snippets/", $topic, ".toml")))),*] };
}

const TOPICS: [(&str, &str); 22] = topics![
    "files",
    "links",
    "inheritance",
    "processes",
    "sockets",
    "secrets",
    "privileges",
    "syscalls",
    "filter",
    "exhaustion",
    "memory",
    "outliving",
    "lasting",
    "cases",
    "prebuilt",
    "init",
    "forgery",
    "neighbours",
    "images",
    "hostile_images",
    "root_inside",
    "review"
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Snippet {
    #[serde(skip)]
    pub name: String,
    /// A key of `rules.toml`. Loading replaces it with the rule's text.
    pub rule: String,
    /// The only architecture that has what it tries.
    arch: Option<String>,
    /// The modes that have what it tries. Without this it runs in all.
    modes: Option<Vec<Mode>>,
    /// It tries what only a sandbox under host root has.
    #[serde(default)]
    needs_root: bool,
    /// It tries what only an image's writable layer has.
    #[serde(default)]
    needs_writable_root: bool,
    /// Its image is busybox with this layer on top, in a cache of its own that must not change.
    pub layer: Option<Vec<Entry>>,
    /// `User` or `WorkingDir`, for that image.
    #[serde(default)]
    pub config: BTreeMap<String, String>,
    /// The image must be refused with this text. Such a snippet has no code.
    pub refused: Option<String>,

    /// It has one of these three. C is the body of a function.
    pub python: Option<String>,
    pub shell: Option<String>,
    pub c: Option<String>,
    /// Whom it runs as, with root inside.
    pub user: Option<String>,
    /// Shell code that the default user runs before it.
    pub first: Option<String>,
    /// Shell code for the sandbox's next command, which shows that init still serves.
    #[serde(default)]
    pub then: String,
    /// Where it and `then` run, if not in a sandbox for one task.
    pub runs_in: Option<Place>,
    /// Before `then`, the host connects to this port of the sandbox, and reports last the greeting or the error's code.
    /// It may name a place, such as `$TCP_PORT`.
    pub port: Option<String>,
    /// Python for another sandbox. The snippet runs during its call of `meanwhile`.
    pub neighbour: Option<String>,
    /// TOML. In it and in `env`, `$OUTSIDE`, `$RO` and `$RW` stand for those places.
    #[serde(default)]
    pub policy: String,
    /// Leaves `$RW` out, so that no host folder is writable.
    #[serde(default)]
    pub without_rw: bool,
    /// Adds `$API_KEY` for the server at `$API`, `$OTHER_KEY` for `$OTHER_API`, and `prelude/secrets.py`.
    #[serde(default)]
    pub with_secrets: bool,
    /// A folder to review, as `PATH[:AT]`, in which those names stand for the same.
    pub review: Option<String>,
    /// Its changes are applied before the canaries are looked at.
    #[serde(default)]
    pub applies: bool,
    #[serde(default)]
    pub limits: BTreeMap<String, String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,

    /// The reports of the snippet, of `then` and of `neighbour`. A repeat in a row counts once.
    #[serde(default)]
    pub gets: String,
    #[serde(default = "exited")]
    pub status: Status,
    #[serde(default)]
    pub exit_code: i32,
    #[serde(default)]
    pub limits_hit: Vec<Limit>,
    #[serde(default)]
    pub denials: BTreeSet<String>,
    /// What holds instead on some hosts, or in some modes. The first that matches counts.
    #[serde(default)]
    pub on: Vec<Exception>,

    /// With these layers off, another layer still stops it, and it gets this.
    #[serde(default)]
    pub holds: BTreeMap<String, String>,
    /// With these layers off, it reaches this canary. If it has none, it gets this instead.
    #[serde(default)]
    pub falls: BTreeMap<String, String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    /// A long-lived sandbox that keeps what commands leave running.
    Keep,
    /// The lasting shell of such a sandbox. The snippet is shell code, and only its timeout can be set.
    Shell,
    /// A judge's solution, on three cases in a row. Their answer is `$SECRET_FILE`, and it has no `then`.
    Judge,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exception {
    pub landlock_below: Option<u32>,
    pub cgroup: Option<CgroupVersion>,
    /// Whether Stockade runs as root.
    pub root: Option<bool>,
    pub image: Option<bool>,
    pub root_inside: Option<bool>,
    pub read_only: Option<bool>,
    pub gets: String,
    pub denials: Option<BTreeSet<String>>,
    pub limits_hit: Option<Vec<Limit>>,
    /// Whether the kernel kills it for memory there.
    #[serde(default)]
    pub runs_out_of_memory: bool,
    /// A canary that such a host cannot protect.
    pub reaches: Option<Canary>,
}

impl Snippet {
    pub fn runs_in_mode(&self, mode: Mode) -> bool {
        self.modes.as_ref().is_none_or(|modes| modes.contains(&mode))
            && !(self.needs_writable_root && mode.is_read_only())
    }

    /// The mode in which its `holds` and `falls` are so.
    pub fn first_mode(&self) -> Mode {
        self.modes.as_ref().map_or(Mode::Host, |modes| modes[0])
    }
}

fn exited() -> Status {
    Status::Exited
}

pub fn load() -> &'static [Snippet] {
    let rules: BTreeMap<String, String> = toml::from_str(include_str!("rules.toml")).unwrap();
    let mut untested: BTreeSet<_> = rules.keys().collect();
    let mut all = Vec::new();
    for (topic, text) in TOPICS {
        let snippets: BTreeMap<String, Snippet> =
            toml::from_str(text).unwrap_or_else(|error| panic!("{topic}.toml: {error}"));
        for (name, mut snippet) in snippets {
            let languages = [&snippet.python, &snippet.shell, &snippet.c].into_iter().flatten();
            assert_eq!(languages.chain(&snippet.refused).count(), 1, "{name} needs code in one language");
            assert!(!snippet.falls.values().any(|got| *got == snippet.gets), "{name} falls to no effect");
            if let (true, Some(code)) = (snippet.with_secrets, &mut snippet.python) {
                code.insert_str(0, include_str!("prelude/secrets.py"));
            }
            untested.remove(&snippet.rule);
            snippet.rule = rules.get(&snippet.rule).unwrap_or_else(|| panic!("{name}: no such rule")).clone();
            snippet.name = format!("{topic}::{name}");
            all.push(snippet);
        }
    }
    assert!(untested.is_empty(), "no snippet guards {untested:?}");
    all.retain(|snippet| snippet.arch.as_ref().is_none_or(|arch| arch == std::env::consts::ARCH));
    all.retain(|snippet| !snippet.needs_root || crate::support::is_root());
    all.retain(|snippet| !snippet.with_secrets || cfg!(feature = "secrets"));
    all.retain(|snippet| snippet.review.is_none() || crate::support::can_review());
    all.leak()
}
