//! `cargo +nightly fuzz run log`
#![no_main]

libfuzzer_sys::fuzz_target!(|log: &[u8]| {
    let mut events = Vec::new();
    if tb_trace::strace::read("log", log, <_>::default(), &mut events).is_ok() {
        tb_fuzz::learn_from(events);
    }
});
