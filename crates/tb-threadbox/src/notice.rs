//! The one line that reports a violation or a complaint.

use std::fmt;

use tb_abi::{promise::Promises, threadbox::Label};
use tb_policy::{Promise, Syscall};

#[derive(Clone, Copy)]
pub struct Notice {
    /// Those that were lacking, or in complain mode first used.
    pub promises: Promises,
    pub label: Label,
    pub call: Syscall,
    pub is_violation: bool,
}

/// It allocates nothing, so a signal handler may use it.
impl fmt::Display for Notice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if self.is_violation {
            "threadbox: killed: thread \""
        } else {
            "threadbox: complain: thread \""
        })?;
        for chunk in self.label.bytes().utf8_chunks() {
            write!(
                formatter,
                "{}{}",
                chunk.valid().escape_debug(),
                chunk.invalid().escape_ascii()
            )?;
        }
        if self.promises.contains(Promises::NEVER) {
            return write!(formatter, "\" called {}, which no promise allows", self.call);
        }
        formatter.write_str(if self.is_violation { "\" lacks" } else { "\" used" })?;
        Promise::each(self.promises).try_for_each(|promise| write!(formatter, " {promise}"))?;
        write!(formatter, " for {}", self.call)
    }
}
