//! Derives a minimal policy from events, and each mechanism's view of one. It needs no kernel and
//! no root.

mod access;
mod capsicum;
mod cover;
mod derive;
pub mod landlock;
mod names;
mod needs;
mod network;
mod observations;
mod paths;
pub mod pledge;
mod rules;
mod runtime;
pub mod seccomp;
mod spelling;
mod start_up;
pub mod threadbox;
pub mod unveil;

pub use access::accesses;
pub use cover::{Cover, Lack};
pub use derive::Learned;
pub use needs::Observation;
pub use network::endpoint;
pub use observations::{Census, Observations, UNNAMED, forked_row, thread_row};
pub use runtime::{is_exempt, is_left_out, is_on_locale, is_on_time_zone, reads_limits};
pub use start_up::remedy;

#[cfg(test)]
fn assert_book_has(name: &str, page: &str) {
    let file = format!("{}/../../docs/book/src/{name}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("INSTA_UPDATE").is_some() {
        std::fs::write(&file, page).unwrap();
    }
    assert_eq!(
        std::fs::read_to_string(file).unwrap(),
        page,
        "run the tests with INSTA_UPDATE=always"
    );
}
