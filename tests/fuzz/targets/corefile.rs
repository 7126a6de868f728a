#![no_main]

use std::sync::LazyLock;

use checks::corefile::Folder;

static FOLDER: LazyLock<Folder> = LazyLock::new(|| {
    let folder = Folder::default();
    // Paths other than imports are relative to the working directory.
    std::env::set_current_dir(folder.path()).unwrap();
    folder
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    FOLDER.check(input);
});
