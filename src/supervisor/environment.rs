//! The variables that a guest starts with. Of the caller's own, only those that name CA certificates carry
//! over.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use crate::language::Variables;
use crate::language::home::{HomeEntry, Tools, venv_python};
use crate::wire::{Account, CommandLimits, HOME};

const PATH: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
const FIXED: [(&str, &str); 6] = [
    ("HOME", HOME),
    ("USER", "sandbox"),
    ("LOGNAME", "sandbox"),
    ("LANG", "C.UTF-8"),
    // Output that sits in a buffer is lost at a timeout.
    ("PYTHONUNBUFFERED", "1"),
    // Node would try io_uring at every start, and the refusal would be in every result.
    ("UV_USE_IO_URING", "0"),
];
const USER_VARIABLES: [&str; 3] = ["HOME", "USER", "LOGNAME"];
/// These libraries start a thread for each of the host's cores unless they are told otherwise.
const THREAD_COUNTS: [&str; 8] = [
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "GOMAXPROCS",
    "DOTNET_PROCESSOR_COUNT",
];

#[derive(Debug)]
pub(super) struct Environment {
    variables: Variables,
    /// What the variables expect in the home folder.
    pub home: Vec<(PathBuf, HomeEntry)>,
    replaced_python: Option<PathBuf>,
}

impl Environment {
    pub fn new(tools: Tools, certificates: &[(OsString, OsString)]) -> Self {
        let Tools { toolchains, last_path, home, replaced_python } = tools;
        let mut path: Vec<&OsStr> = Vec::new();
        let folders =
            toolchains.iter().flat_map(|toolchain| &toolchain.path).map(|folder| folder.as_os_str());
        for folder in
            folders.chain(PATH.map(OsStr::new)).chain(last_path.iter().map(|folder| folder.as_os_str()))
        {
            if !path.contains(&folder) {
                path.push(folder);
            }
        }
        let mut variables: BTreeMap<_, _> =
            FIXED.iter().map(|(name, value)| (name.into(), value.into())).collect();
        variables.extend(toolchains.iter().rev().flat_map(|toolchain| toolchain.env.iter().cloned()));
        variables.extend(certificates.iter().cloned());
        variables.insert("PATH".into(), path.join(OsStr::new(":")));
        Self { variables, home, replaced_python }
    }

    /// The same in an image, whose own variables come first.
    pub fn in_image(&self, account: &Account, own: &[(String, String)]) -> Self {
        let mut variables = self.variables.clone();
        let user = USER_VARIABLES.into_iter().zip([&account.home, &account.name, &account.name]);
        variables.extend(user.map(|(name, value)| (name.into(), value.into())));
        variables.extend(own.iter().map(|(name, value)| (name.into(), value.into())));
        Self { variables, home: Vec::new(), replaced_python: None }
    }

    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    /// Has a language's step use the venv's Python. A caller's own command is a program alone, and stays.
    pub fn redirect(&self, step: &mut [OsString]) {
        if let ([program, _, ..], Some(replaced)) = (step, &self.replaced_python)
            && program == replaced
        {
            *program = venv_python().into();
        }
    }

    /// The variables of one command. Later `extra` ones replace earlier ones. For one that names its user, the worker
    /// fills in those that describe the user.
    pub fn with(
        &self,
        limits: &CommandLimits,
        names_user: bool,
        extra: impl Iterator<Item = (OsString, OsString)>,
    ) -> Vec<(OsString, OsString)> {
        let threads = OsString::from(limits.thread_count().to_string());
        let mut variables = self.variables.clone();
        for name in THREAD_COUNTS {
            variables.entry(name.into()).or_insert_with(|| threads.clone());
        }
        if names_user {
            variables.retain(|name, _| !USER_VARIABLES.iter().any(|own| name == own));
        }
        variables.extend(extra);
        variables.into_iter().collect()
    }
}
