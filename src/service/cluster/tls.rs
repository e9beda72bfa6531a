//! TLS between nodes, and to the database and the store.
//!
//! Each node derives the same certificate authority from the cluster's secret, and issues itself a certificate. So to
//! hold a valid certificate is to know the secret. A node answers only to its own id, in case another has had its address.

use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519};
use ring::hmac;
use stockade::Result;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig, version};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::membership::Membership;
use crate::service::reloadable_file::ReloadableFile;
use crate::service::tls::provider;
use crate::service::{config_error, internal_error};

const NODE_DOMAIN: &str = "node.stockade.invalid";
const MIN_SECRET_BYTES: usize = 32;
/// What goes before an Ed25519 seed in PKCS #8: RFC 8410, section 7.
const ED25519_PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub(crate) struct ClusterSecret(hmac::Key);

pub(super) struct PeerTls {
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

/// Refuses a handshake that asks for another node.
struct OwnName {
    key: Arc<CertifiedKey>,
    membership: Arc<Membership>,
}

pub(super) fn node_name(id: &str) -> String {
    format!("{id}.{NODE_DOMAIN}")
}

impl ResolvesServerCert for OwnName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        (hello.server_name()? == node_name(&self.membership.node().id)).then(|| self.key.clone())
    }
}

impl std::fmt::Debug for OwnName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OwnName").finish_non_exhaustive()
    }
}

impl ClusterSecret {
    /// White space around it does not count, so that an editor's last newline makes no other secret.
    pub(super) fn read(file: &Path) -> Result<Self> {
        let bytes = ReloadableFile::open(file)?.read()?;
        match bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes).trim_ascii() {
            secret if secret.len() >= MIN_SECRET_BYTES => Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, secret))),
            _ => Err(config_error(format!("{file:?} has under {MIN_SECRET_BYTES} bytes"))
                .with_hint("Make it with `openssl rand -hex 32`, and give every node the same")),
        }
    }

    /// 32 bytes that tell nothing about the secret, or about those for another purpose.
    pub fn derive(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&self.0, purpose.as_bytes())
    }

    pub(super) fn peer_tls(&self, membership: Arc<Membership>) -> Result<PeerTls> {
        self.issue(membership).map_err(|cause| internal_error("make the node's certificate", cause))
    }

    fn issue(&self, membership: Arc<Membership>) -> Result<PeerTls, Box<dyn std::error::Error>> {
        let seed = [ED25519_PKCS8_PREFIX, self.derive("certificate authority").as_ref()].concat();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.distinguished_name.push(DnType::CommonName, "Stockade cluster");
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&seed.into(), &PKCS_ED25519)?;
        let authority = CertifiedIssuer::self_signed(params, key)?;
        let own_key = KeyPair::generate_for(&PKCS_ED25519)?;
        let chain =
            vec![CertificateParams::new([node_name("*")])?.signed_by(&own_key, &authority)?.der().clone()];
        let own_key = || PrivatePkcs8KeyDer::from(own_key.serialize_der()).into();

        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;
        let roots = Arc::new(roots);
        let server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&version::TLS13])?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build()?,
            )
            .with_cert_resolver(Arc::new(OwnName {
                key: CertifiedKey::from_der(chain.clone(), own_key(), &provider())?.into(),
                membership,
            }));
        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&version::TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, own_key())?;
        Ok(PeerTls { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}

/// It trusts the authorities in `ca_file`, or else the system's.
pub(super) fn client_config(ca_file: Option<&Path>) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match ca_file {
        Some(file) => {
            let pem = ReloadableFile::open(file)?.read()?;
            if roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).flatten()).0 == 0 {
                return Err(config_error(format!("{file:?} has no certificate in PEM form")));
            }
        }
        None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
    }
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(builder
        .map_err(|cause| internal_error("set up TLS", cause))?
        .with_root_certificates(roots)
        .with_no_client_auth())
}
