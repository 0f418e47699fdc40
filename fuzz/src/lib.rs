//! What the fuzz targets share.

use tb_learn::Observations;
use tb_policy::{event::Event, file};

/// Whatever a reader lets through must give a policy that tb can read again.
pub fn learn_from(events: Vec<Event>) {
    let mut observations = Observations::default();
    events.into_iter().for_each(|event| observations.add(event));
    let policy = observations.learn().policy;
    let text = file::render(&policy, &[""]);
    assert_eq!(file::parse(&text).unwrap_or_else(|error| panic!("{error}")), policy);
}
