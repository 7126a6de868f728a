//! What concerns a whole Corefile. Each directive has its own tests.

mod problems;
mod syntax;

use super::*;
use crate::directive::Hosts;
use crate::directive::testing::*;

#[test]
fn blocks_settle_what_concerns_the_process() {
    let text = "a {\nreload 9s\nhealth {\nlameduck 1s\n}\n}\nb {\nreload 4s\nmultisocket\nhealth {\nlameduck 3s\n}\n}";
    let config = Config { blocks: blocks(text) };
    assert_eq!(
        (config.reload().unwrap().interval, config.lameduck()),
        (seconds(4.0), seconds(3.0))
    );
    assert!(config.shares_ports());
}
