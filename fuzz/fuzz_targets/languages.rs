#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = stockade::fuzzing::languages(bytes));
