//! A certificate authority that lasts for one test.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};

use crate::process::{command, run};
use crate::scratch::Scratch;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its private key, both as PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Default for Authority {
    fn default() -> Self {
        Self::with_key(new_key())
    }
}

impl Authority {
    /// Authorities with the same key trust what each other issued.
    pub(crate) fn with_key(key: KeyPair) -> Self {
        let mut params = subject("testbed authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self(CertifiedIssuer::self_signed(params, key).expect("sign the authority"))
    }

    pub(crate) fn key(&self) -> String {
        self.0.key().serialize_pem()
    }

    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    /// `names` are host names or IP addresses.
    pub fn server(&self, names: &[impl AsRef<str>]) -> Identity {
        self.issue(server_subject(names), ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// Kubernetes takes the common name as the user.
    pub fn client(&self, common_name: &str) -> Identity {
        self.issue(subject(common_name), ExtendedKeyUsagePurpose::ClientAuth)
    }

    /// As [`Self::client`], but of X.509 version 1. `key` is what follows openssl's `-newkey`.
    pub fn openssl_client(&self, common_name: &str, key: &str) -> Identity {
        let files = Scratch::default();
        files.write("ca.crt", self.certificate());
        files.write("ca.key", self.key());
        // Version 1 was the default before OpenSSL 3.2.
        let script = format!(
            "openssl req -x509 $(openssl req -help 2>&1 | grep -o -e -x509v1) -config /dev/null \
             -CA ca.crt -CAkey ca.key -subj /CN={common_name} -nodes -newkey {key} -keyout key -out crt
             openssl x509 -in crt -noout -text | grep -q 'Version: 1'"
        );
        run(command("sh").args(["-ec", &script]).current_dir(files.root()));
        let read = |name| std::fs::read_to_string(files.path(name)).expect("openssl's output");
        Identity { certificate: read("crt"), key: read("key") }
    }

    fn issue(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Identity {
        params.extended_key_usages = vec![usage];
        let key = new_key();
        let certificate = params.signed_by(&key, &self.0).expect("sign a certificate");
        Identity { certificate: certificate.pem(), key: key.serialize_pem() }
    }
}

/// A server that is its own authority, as `openssl req -x509` makes it.
pub fn self_signed(names: &[impl AsRef<str>]) -> Identity {
    let (mut params, key) = (server_subject(names), new_key());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let certificate = params.self_signed(&key).expect("sign a certificate");
    Identity { certificate: certificate.pem(), key: key.serialize_pem() }
}

pub fn new_key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}

fn server_subject(names: &[impl AsRef<str>]) -> CertificateParams {
    let names: Vec<_> = names.iter().map(|name| name.as_ref().to_owned()).collect();
    let mut params = subject("testbed server");
    params.subject_alt_names =
        CertificateParams::new(names).expect("valid names").subject_alt_names;
    params
}

fn subject(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
