//! `cargo +nightly fuzz run trace`
#![no_main]

libfuzzer_sys::fuzz_target!(|trace: &[u8]| {
    let mut events = Vec::new();
    if tb_trace::saved::read(trace, &mut events).is_ok() {
        tb_fuzz::learn_from(events);
    }
});
