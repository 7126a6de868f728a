#![no_main]

use std::sync::LazyLock;

use checks::query::Server;

static SERVER: LazyLock<Server> = LazyLock::new(Server::default);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    SERVER.check(input);
});
