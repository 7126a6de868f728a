//! A certificate authority that lasts for one test.

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose,
};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its private key, both as PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Default for Authority {
    fn default() -> Self {
        let mut params = subject("testbed authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self(CertifiedIssuer::self_signed(params, new_key()).expect("sign the authority"))
    }
}

impl Authority {
    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    /// `names` are host names or IP addresses.
    pub fn server(&self, names: &[impl AsRef<str>]) -> Identity {
        let names: Vec<_> = names.iter().map(|name| name.as_ref().to_owned()).collect();
        let mut params = subject("testbed server");
        params.subject_alt_names =
            CertificateParams::new(names).expect("valid names").subject_alt_names;
        self.issue(params, ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// Kubernetes takes the common name as the user.
    pub fn client(&self, common_name: &str) -> Identity {
        self.issue(subject(common_name), ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn issue(&self, mut params: CertificateParams, usage: ExtendedKeyUsagePurpose) -> Identity {
        params.extended_key_usages = vec![usage];
        let key = new_key();
        let certificate = params.signed_by(&key, &self.0).expect("sign a certificate");
        Identity { certificate: certificate.pem(), key: key.serialize_pem() }
    }
}

pub fn new_key() -> KeyPair {
    KeyPair::generate().expect("generate a key")
}

fn subject(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}
