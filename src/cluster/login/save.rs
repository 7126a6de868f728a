//! Writing an auth provider's renewed tokens back to the kubeconfig. All of this blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::LoginError;
use super::kubeconfig::{UserEntry, file_error, parse};
use crate::files;
use crate::pattern::Pattern;

const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub fn save(user: &UserEntry, id_token: &str, refresh_token: &str) -> Result<(), LoginError> {
    let write = || {
        let _lock = Lock::take(&user.path)?;
        let mut text = fs::read_to_string(&user.path)?;
        for (key, value) in [("refresh-token", refresh_token), ("id-token", id_token)] {
            text = with_setting(&text, &user.name, key, value).ok_or_else(|| {
                io::Error::other(format!("`{key}` is not written as `{key}: VALUE` on one line"))
            })?;
        }
        // In place, as kubectl does, so that links, mounts, the owner and the mode stay.
        let mut file = File::options().write(true).open(&user.path)?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)
    };
    write().map_err(|error| file_error(&user.path, error))
}

/// The file `KUBECONFIG.lock`, which kubectl also holds while it writes.
struct Lock(PathBuf);

impl Lock {
    /// Returns `None` if the folder is read-only, as it may be when only the file is mounted.
    fn take(kubeconfig: &Path) -> io::Result<Option<Self>> {
        let (path, start) = (kubeconfig.with_added_extension("lock"), Instant::now());
        loop {
            match File::create_new(&path) {
                Ok(_) => return Ok(Some(Self(path))),
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Ok(None),
                Err(_) if start.elapsed() < LOCK_PATIENCE => std::thread::sleep(LOCK_PATIENCE / 40),
                Err(_) => return Err(io::Error::other(format!("{} exists", path.display()))),
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Edits the text, so that comments and unknown fields stay. Each candidate edit is checked by parsing the result.
fn with_setting(text: &str, user: &str, key: &str, value: &str) -> Option<String> {
    let entries = |key: &str| {
        let scalar = r#""(?:[^"\\]|\\.)*"|'[^']*'|[^\s,}#]*"#;
        let pattern = Pattern::new(&format!(r#"["']?{key}["']?[ \t]*:[ \t]*(?:{scalar})"#));
        pattern.expect("a valid pattern").find_all(text)
    };
    let entry = format!("{}: {}", json!(key), json!(value));
    let replaced = entries(key).into_iter().map(|place| (place, entry.clone()));
    // A missing key goes before the refresh token, in YAML's block style or else its flow style.
    let inserted = entries("refresh-token").into_iter().flat_map(|place| {
        let indent = " ".repeat(text[..place.start].rsplit('\n').next().map_or(0, str::len));
        [format!("{entry}\n{indent}"), format!("{entry}, ")]
            .map(|entry| (place.start..place.start, entry))
    });
    let (old_value, rest) = split_off(text, user, key)?;
    let mut edits = replaced.chain(inserted.filter(|_| old_value.is_none()));
    edits.find_map(|(place, entry)| {
        let edited = format!("{}{entry}{}", &text[..place.start], &text[place.end..]);
        let (new_value, new_rest) = split_off(&edited, user, key)?;
        (new_value? == value && new_rest == rest).then_some(edited)
    })
}

/// Gives the user's value for `key`, and the documents without that key, which users may share by an anchor.
fn split_off(text: &str, user: &str, key: &str) -> Option<(Option<String>, Value)> {
    let mut documents = parse(&files::decode(text.as_bytes()), Path::new("kubeconfig"))?;
    let mut found = None;
    for named in documents.iter_mut().flat_map(|it| &mut it.auth_infos) {
        let provider = named.auth_info.as_mut().and_then(|it| it.auth_provider.as_mut());
        let value = provider.and_then(|it| it.config.remove(key));
        if named.name == user {
            found.get_or_insert(value);
        }
    }
    Some((found?, serde_json::to_value(documents).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn users(ours: &str) -> String {
        let start = "  user:\n    auth-provider:\n      name: oidc\n      config:";
        format!(
            "# id-token: a note\nusers:\n- name: other\n{start} {{id-token: old, refresh-token: r}}\n\
             - name: ours\n{start}{ours}\n"
        )
    }

    #[test]
    fn only_the_user_s_own_entry_changes() {
        for (before, after) in [
            ("\n        id-token: old # note", "\n        NEW # note"),
            ("\n        id-token: ''", "\n        NEW"),
            ("\n        refresh-token: r", "\n        NEW\n        refresh-token: r"),
            (r#" {"id-token":"o\"ld","a":"b"}"#, r#" {NEW,"a":"b"}"#),
            (" {a: b, refresh-token: r}", " {a: b, NEW, refresh-token: r}"),
        ] {
            let expected = users(after).replace("NEW", r##""id-token": "#new: \"""##);
            assert_eq!(
                with_setting(&users(before), "ours", "id-token", "#new: \""),
                Some(expected)
            );
        }
    }

    #[test]
    fn a_value_of_several_lines_is_left_alone() {
        let text = users("\n        id-token: >-\n          old\n        refresh-token: r");
        assert_eq!(with_setting(&text, "ours", "id-token", "new"), None);
    }
}
