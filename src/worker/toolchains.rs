//! Finding languages in an image. Its author chose the files and the variables, so the search is bounded.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::time::{ClockId, clock_gettime};

use crate::discovery::{MAX_ANSWER, Outcome, Request, System, is_program};
use crate::fs::stream::{TransferError, send_reply};
use crate::wire::decode;
use crate::{Error, Result};

/// For each language. The .NET SDK takes about 1,000.
const MAX_STEPS: u32 = 20_000;
/// For all of them. One step can lead through 40 links of 4 KiB each.
const MAX_CPU_SECONDS: i64 = 3;

struct Guest<'a> {
    request: &'a Request,
    steps: Cell<u32>,
}

impl System for Guest<'_> {
    fn variable(&self, name: &str) -> Option<OsString> {
        self.request.variables.get(name).cloned()
    }

    /// A version manager's shim is taken as it is, since all of its state is in the sandbox too.
    fn program(&self, folder: &Path, name: &str) -> Result<Option<PathBuf>> {
        Ok(Some(folder.join(name)).filter(|path| is_program(path)))
    }

    fn count_step(&self) -> Result<()> {
        self.steps.update(|steps| steps + 1);
        if self.steps.get() > MAX_STEPS || clock_gettime(ClockId::ProcessCPUTime).tv_sec >= MAX_CPU_SECONDS {
            return Err(Error::too_large(format!(
                "the search gave up at its limit of {MAX_STEPS} names or {MAX_CPU_SECONDS} s"
            )));
        }
        Ok(())
    }
}

pub(super) fn find(mut stream: &UnixStream) -> Result<(), TransferError> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes)?;
    let request: Request = decode(&bytes)?;
    let outcomes = request.queries.iter().map(|query| {
        let outcome = query
            .find(&Guest { request: &request, steps: Cell::new(0) })
            .map_err(|error| error.to_string())?;
        let fits = postcard::to_stdvec(&outcome).is_ok_and(|bytes| bytes.len() <= MAX_ANSWER);
        if fits { outcome } else { Err(format!("the paths that were found exceed {} KiB", MAX_ANSWER >> 10)) }
    });
    send_reply(&mut stream, &Vec::<Outcome>::from_iter(outcomes))
}
