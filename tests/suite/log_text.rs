//! Text that some test requires to be absent from a log. Another requires each to be present, so that
//! rewording a message fails a test, and cannot leave one that checks nothing.

pub const WARNING: &str = "[WARNING]";
pub const ERROR: &str = "[ERROR]";
pub const SERVES: &str = " serves ";
pub const IN_SYNC: &str = "in sync";
pub const PUT_BACK: &str = "put back";
pub const WOULD_LOOP: &str = "would loop";
pub const CANNOT_ACCEPT: &str = "cannot accept";
