//! The state file.

use sidecar_dns::source::endpoints::state::{decode, encode};

/// What is accepted can be written and read again unchanged. Returns whether it was accepted.
pub fn check(input: &[u8]) -> bool {
    let state = match decode(input) {
        Ok(state) => state,
        Err(error) => {
            assert!(!error.to_string().is_empty());
            return false;
        }
    };
    assert_eq!(decode(&encode(&state)).expect("our own output is readable"), state);
    true
}
