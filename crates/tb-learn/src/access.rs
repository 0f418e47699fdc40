//! Which access to which paths an operation needs.

use std::path::Path;

use libc::*;
use tb_policy::{
    Access,
    event::{Address, Operation},
    signature::{Field, Usage},
};

use crate::{rules::TMPFILE, spelling::is_kernel_file};

fn open_access(flags: i32) -> &'static [Access] {
    use Access::*;
    let (reads, writes) = (flags & O_WRONLY == 0, flags & (O_ACCMODE | O_TRUNC) != 0);
    match (reads, writes, flags & (O_CREAT | TMPFILE) != 0) {
        _ if flags & O_PATH != 0 => &[Stat],
        (true, false, false) if flags & O_DIRECTORY != 0 => &[List],
        (true, false, false) => &[Read],
        (true, false, true) => &[Read, Create],
        (true, true, false) => &[Read, Write],
        (true, true, true) => &[Read, Write, Create],
        (false, _, false) => &[Write],
        (false, _, true) => &[Write, Create],
    }
}

/// The paths that an operation names, and what it does or tries to do to each.
pub fn accesses(operation: &Operation) -> impl Iterator<Item = (&Path, &'static [Access])> {
    use Access::*;
    let flags = operation.value(Field::Flags).unwrap_or(0) as i32;
    let named = operation.paths().map(move |(path, usage)| {
        let access: &[Access] = match usage {
            Usage::RenameFrom | Usage::RenameTo if flags & RENAME_EXCHANGE as i32 != 0 => {
                &[Stat, Create, Remove]
            }
            Usage::Open if flags & O_CREAT != 0 && is_kernel_file(path) => {
                open_access(flags & !O_CREAT)
            }
            Usage::Open => open_access(flags),
            Usage::Overwrite if is_kernel_file(path) => &[Write],
            Usage::Overwrite => &[Write, Create],
            Usage::Inspect | Usage::LinkFrom => &[Stat],
            Usage::Create => &[Create],
            Usage::Remove => &[Remove],
            Usage::RenameFrom => &[Stat, Remove],
            Usage::RenameTo if flags & RENAME_NOREPLACE as i32 != 0 => &[Create],
            Usage::RenameTo => &[Create, Remove],
            Usage::Attributes => &[Attributes],
            Usage::Truncate => &[Write],
            Usage::Execute => &[Execute],
            Usage::LinkText => &[],
        };
        (path, access)
    });
    let socket = match operation.address() {
        Some(Address::Unix(path)) if operation.name() == "bind" => Some((&**path, &[Create][..])),
        Some(Address::Unix(path)) => Some((&**path, &[Connect][..])),
        _ => None,
    };
    // This opens a terminal's other end, whichever that is, with no path.
    let opens_peer =
        operation.value(Field::Request) == Some(TIOCGPTPEER as u32) && operation.name() == "ioctl";
    named.chain(socket).chain(opens_peer.then_some((Path::new("/dev/pts/0"), &[Read, Write][..])))
}
