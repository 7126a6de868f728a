//! The TLS options of `forward`. The files are read here, so that a reload notices new content.

use std::fmt;
use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};

use super::Problem;
use super::syntax::Node;
use crate::files;

const MAX_PEM_SIZE: usize = 4 << 20;

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Tls {
    /// When absent, the certificate must name the upstream's IP address.
    pub server_name: Option<ServerName<'static>>,
    /// When absent, the system's.
    pub roots: Option<Vec<CertificateDer<'static>>>,
    pub identity: Option<ClientIdentity>,
}

#[derive(PartialEq, Eq)]
pub struct ClientIdentity {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
}

impl Clone for ClientIdentity {
    fn clone(&self) -> Self {
        Self { chain: self.chain.clone(), key: self.key.clone_key() }
    }
}

impl fmt::Debug for ClientIdentity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ClientIdentity").finish_non_exhaustive()
    }
}

impl Tls {
    pub(super) fn set_server_name(&mut self, option: &Node) -> Result<(), Problem> {
        let text = option.single("NAME")?;
        let name = ServerName::try_from(text.to_owned());
        self.server_name =
            Some(name.map_err(|_| option.error(format!("`{text}` is not a host name")))?);
        Ok(())
    }

    pub(super) fn read_files(&mut self, option: &Node) -> Result<(), Problem> {
        let (identity, roots) = match option.arguments()[..] {
            [] => (None, None),
            [roots] => (None, Some(roots)),
            [chain, key] => (Some((chain, key)), None),
            [chain, key, roots] => (Some((chain, key)), Some(roots)),
            _ => return Err(option.usage("[CERT KEY] [CA]")),
        };
        self.roots = roots.map(|path| read_pem(option, path, "certificate")).transpose()?;
        if let Some((chain, key)) = identity {
            let chain = read_pem(option, chain, "certificate")?;
            self.identity = Some(ClientIdentity {
                chain,
                key: read_pem(option, key, "private key")?.remove(0),
            });
        }
        Ok(())
    }
}

/// Never empty.
fn read_pem<T: PemObject>(option: &Node, path: &str, what: &str) -> Result<Vec<T>, Problem> {
    let bytes = files::read_regular(Path::new(path), MAX_PEM_SIZE)
        .map_err(|error| option.error(format!("cannot read {path}: {error}")))?;
    let items = T::pem_slice_iter(&bytes).collect::<Result<Vec<_>, _>>().ok();
    items
        .filter(|items| !items.is_empty())
        .ok_or_else(|| option.error(format!("{path} holds no {what} in PEM form")))
}
