//! Dockerfiles, from their text to the steps of a build. Pure.
//!
//! `lines` finds the instructions, `parse` reads each, `stages` picks what a target needs, and `steps` applies the
//! variables. All that is not supported has been refused by then, so no step runs for a build that cannot finish.
//!
//! The best-kept crate, parse-dockerfile, misses a here-document that does not start its line, as in
//! `RUN cat <<EOF >file`, and neither splits `ENV` nor expands variables.

mod expand;
mod lines;
mod parse;
mod stages;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use parse::Dockerfile;
pub(crate) use stages::{Base, Stages};
pub(crate) use steps::{Action, CopyStep, RunStep, StageSteps, Step};

use crate::Error;

pub(crate) fn at_line(line: usize) -> impl Fn(Error) -> Error {
    move |error| error.within(format_args!("line {line}"))
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::request(format!("{what} is not supported"))
}
