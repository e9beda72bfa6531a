//! Collecting what a guest wrote in a reviewed folder, and applying it to the host's.
//!
//! A worker in the guest's sandbox only reports its private layer (`scan`). All else happens in sandboxes that have the
//! host's folders and no guest, whose workers trust nothing in that report.

mod apply;
mod baseline;
mod check;
mod compare;
mod host;
mod links;
mod scan;
mod stage;
mod writer;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;

use crate::error::Context;
use crate::fs::record::Record;
use crate::fs::stream::TransferError;
use crate::wire::review::ReviewCall;
use crate::wire::{Channel, Received};
use crate::{Error, Result};

pub(super) fn serve(call: ReviewCall, stream: UnixStream) -> Result<(), TransferError> {
    let channel = |stream| Channel::from(OwnedFd::from(stream));
    match call {
        ReviewCall::Baseline { folders } => Ok(baseline::take(folders)?),
        ReviewCall::Stamp { folders } => Ok(channel(stream).send(&scan::stamp(folders), &[])?),
        ReviewCall::Scan { places } => scan::send(&stream, &places),
        ReviewCall::Compare(request) => {
            let ((), [scanner, record]) = receive(&channel(stream))?;
            compare::write_record(&scanner.into(), File::from(record), &request)
        }
        ReviewCall::Apply(step) => {
            // The lock is held until this worker is dead, even if its caller dies first.
            let channel = channel(stream);
            let (transaction, [record, _lock]) = receive(&channel)?;
            let unlocked = apply::run(step, &Record::read(record.into())?, &transaction)?;
            Ok(channel.send(&unlocked, &[])?)
        }
    }
}

fn receive<T: DeserializeOwned>(channel: &Channel) -> Result<(T, [OwnedFd; 2])> {
    let received = channel.receive().doing("read the call")?;
    let whole = received.and_then(|Received { message, fds }| Some((message, fds.try_into().ok()?)));
    whole.ok_or_else(|| Error::internal("read the call", "it is incomplete"))
}
