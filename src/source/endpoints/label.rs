//! The name that a kOps label stands for.

use crate::wire::{Name, NameError};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    #[error("is not a name: {0}")]
    Invalid(#[from] NameError),
    #[error("is not a name under internal.{0}")]
    Outside(Name),
}

/// Makes `<prefix>.<cluster>`, where the prefix is a constant and not input.
pub fn under_cluster(prefix: &str, cluster: &Name) -> Result<Name, NameError> {
    prefix.parse::<Name>()?.under(cluster.view())
}

/// `value` is short (`api`, `main.etcd`) or a full name under `internal.<cluster>`.
pub fn name(value: &str, cluster: &Name) -> Result<Name, LabelError> {
    let name: Name = value.parse()?;
    if name.view().is_wildcard() {
        return Err(NameError::Character('*').into());
    }
    let internal = under_cluster("internal", cluster)?;
    if name.view().parent().is_some_and(|parent| parent.is_within(internal.view())) {
        return Ok(name);
    }
    // Appending to what was meant as a full name would hide the mistake.
    let is_full = value.ends_with('.')
        || name.view().is_within(cluster.view())
        || name.view().labels().any(|label| label == b"internal");
    if is_full {
        return Err(LabelError::Outside(cluster.clone()));
    }
    Ok(name.under(internal.view())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_give_names_under_internal_alone() {
        let cluster: Name = "demo.example".parse().unwrap();
        let outside = || Err(LabelError::Outside(cluster.clone()));
        for (value, expected) in [
            ("api", Ok("api.internal.demo.example")),
            ("Main.etcd", Ok("main.etcd.internal.demo.example")),
            ("api.internal.demo.example", Ok("api.internal.demo.example")),
            ("api.internal.demo.example.", Ok("api.internal.demo.example")),
            ("www.bank.example", Ok("www.bank.example.internal.demo.example")),
            ("www.bank.example.", outside()),
            ("api.internal.other.example", outside()),
            ("api.demo.example", outside()),
            ("internal.demo.example", outside()),
            ("", Err(NameError::EmptyLabel.into())),
            ("a..b", Err(NameError::EmptyLabel.into())),
            ("*", Err(NameError::Character('*').into())),
        ] {
            let expected = expected.map(|name| name.parse().unwrap());
            assert_eq!(name(value, &cluster), expected, "{value}");
        }
    }
}
