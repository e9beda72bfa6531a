//! `stockade serve` as its clients and its operator see it: the real binary, on the real kernel.
//!
//! With `STOCKADE_TEST_CLUSTER=1`, each service is one of three nodes, and requests for its sandboxes go to the other two.

#[path = "../support/mod.rs"]
mod support;

#[path = "../support/images.rs"]
mod test_images;

#[path = "../oracle/api.rs"]
mod api;

mod accounts;
mod attach;
mod backends;
mod bad_input;
mod cells;
mod client;
mod connections;
mod copies;
mod descriptors;
mod disconnects;
mod e2b;
mod harness;
mod host_faults;
mod image_pulls;
mod images;
mod jobs;
mod judge;
mod judge0;
mod lasting_work;
mod logging;
mod network;
mod operations;
mod pool;
mod ports;
mod privilege;
mod processes;
mod quotas;
mod restart;
mod routes;
mod secrets;
mod setup;
mod shell;
mod slips;
mod starting;
mod state;
mod tenancy;

use setup::{POLICY, both, both_keeping, prepared, start, tenant};
