//! The TLS options of `forward`. The files are read here, so that a reload notices new content.

use std::path::Path;

use rustls::pki_types::ServerName;
use rustls::pki_types::pem::PemObject;

use crate::corefile::{Node, Problem};
use crate::crypto::ClientIdentity;
use crate::files;
use crate::upstream::Tls;

const MAX_PEM_SIZE: usize = 4 << 20;

pub(super) fn server_name(option: &Node) -> Result<ServerName<'static>, Problem> {
    let text = option.single("NAME")?;
    let name = ServerName::try_from(text.to_owned());
    name.map_err(|_| option.error(format!("`{text}` is not a host name")))
}

pub(super) fn read_files(tls: &mut Tls, option: &Node, root: &Path) -> Result<(), Problem> {
    let paths: Vec<_> = option.arguments().iter().map(|path| root.join(path)).collect();
    let (identity, roots) = match &paths[..] {
        [] => (None, None),
        [roots] => (None, Some(roots)),
        [chain, key] => (Some((chain, key)), None),
        [chain, key, roots] => (Some((chain, key)), Some(roots)),
        _ => return Err(option.usage("[CERT KEY] [CA]")),
    };
    tls.roots = roots.map(|path| read_pem(option, path, "certificate")).transpose()?;
    if let Some((chain, key)) = identity {
        let chain = read_pem(option, chain, "certificate")?;
        tls.identity =
            Some(ClientIdentity { chain, key: read_pem(option, key, "private key")?.remove(0) });
    }
    Ok(())
}

/// Reads the items of a PEM file. It fails if there are none.
fn read_pem<T: PemObject>(option: &Node, path: &Path, what: &str) -> Result<Vec<T>, Problem> {
    let shown = path.display();
    let bytes = files::read_regular(path, MAX_PEM_SIZE)
        .map_err(|error| option.error(format!("cannot read {shown}: {error}")))?;
    let items = T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>().ok();
    items
        .filter(|items| !items.is_empty())
        .ok_or_else(|| option.error(format!("{shown} holds no {what} in PEM form")))
}
