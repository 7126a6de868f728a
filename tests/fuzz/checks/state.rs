//! The state file.

use sidecar_dns::internals::{decode_state, encode_state};

/// What is accepted can be written and read again unchanged. Returns whether it was accepted.
pub fn check(input: &[u8]) -> bool {
    let state = match decode_state(input) {
        Ok(state) => state,
        Err(error) => {
            assert!(!error.to_string().is_empty());
            return false;
        }
    };
    assert_eq!(decode_state(&encode_state(&state)).expect("our own output is readable"), state);
    true
}
