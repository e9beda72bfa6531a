#![no_main]
#![allow(dead_code)]

// The service is in the command's crate, which nothing can depend on.
#[path = "../../src/service/api/e2b/envelope.rs"]
mod envelope;
#[path = "../../src/service/api/e2b/fuzzing.rs"]
mod fuzzing;
#[path = "../../src/service/api/e2b/multipart.rs"]
mod multipart;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fuzzing::framing(bytes);
});
