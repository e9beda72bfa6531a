//! What an image says about the processes that run in it. Pure.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_STRINGS: usize = 2048;
const MAX_BYTES: usize = 256 << 10;
const MAX_WORKING_DIR: usize = 4095;
const MAX_USER: usize = 256;

/// An empty field is unset. The image cache stores this.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ImageConfig {
    pub env: Vec<(String, String)>,
    pub working_dir: String,
    pub user: String,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub shell: Vec<String>,
}

/// The `config` object of an image's configuration, where Go writes `null` for whatever is empty.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct ExecutionParameters {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
}

impl ImageConfig {
    /// Refuses what is too large, or cannot be passed to a process.
    pub fn check(&self) -> Result<()> {
        let variables = self.env.iter().flat_map(|(name, value)| [name, value]);
        let words = self.entrypoint.iter().chain(&self.cmd).chain(&self.shell);
        let strings = Vec::from_iter(variables.chain(words).chain([&self.working_dir, &self.user]));
        if strings.iter().any(|text| text.contains('\0')) {
            return Err(Error::request("its configuration has a NUL byte").with_hint("Build the image again"));
        }
        let excess = if self.working_dir.len() > MAX_WORKING_DIR {
            format!("its WORKDIR is over {MAX_WORKING_DIR} bytes")
        } else if self.user.len() > MAX_USER {
            format!("its USER is over {MAX_USER} bytes")
        } else if strings.len() > MAX_STRINGS
            || strings.iter().map(|text| text.len()).sum::<usize>() > MAX_BYTES
        {
            format!(
                "its ENV, ENTRYPOINT, CMD and SHELL are over {MAX_STRINGS} strings or {} KiB",
                MAX_BYTES >> 10
            )
        } else {
            return Ok(());
        };
        Err(Error::too_large(excess))
    }
}

impl TryFrom<ExecutionParameters> for ImageConfig {
    type Error = Error;

    fn try_from(parameters: ExecutionParameters) -> Result<Self> {
        let variable = |entry: &String| {
            let (name, value) = entry.split_once('=').filter(|(name, _)| !name.is_empty())?;
            Some((name.into(), value.into()))
        };
        let config = Self {
            env: parameters.env.iter().flatten().filter_map(variable).collect(),
            working_dir: parameters.working_dir.unwrap_or_default(),
            user: parameters.user.unwrap_or_default(),
            entrypoint: parameters.entrypoint.unwrap_or_default(),
            cmd: parameters.cmd.unwrap_or_default(),
            shell: parameters.shell.unwrap_or_default(),
        };
        config.check().map(|()| config)
    }
}
