//! The proxy's two ends of TLS. Both offer only HTTP/1.1.

use std::io;
use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::policy::network::Target;
use crate::worker::proxy::protocol::{Der, Interception};

const HTTP_1: &[u8] = b"http/1.1";

#[expect(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the other provider is a large C build"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub(super) fn acceptor(Interception { certificate, key, .. }: &Interception) -> io::Result<TlsAcceptor> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            let key = PrivatePkcs8KeyDer::from(key.clone()).into();
            builder.with_no_client_auth().with_single_cert(vec![certificate.clone().into()], key)
        })
        .map_err(io::Error::other)?;
    config.alpn_protocols = vec![HTTP_1.into()];
    Ok(Arc::new(config).into())
}

/// One for each set of authorities. `None` stands for a set that is empty.
pub(super) struct Connectors {
    usual: Option<TlsConnector>,
    own: Vec<(Vec<Target>, Option<TlsConnector>)>,
}

impl Connectors {
    pub fn new(interception: &Interception) -> io::Result<Self> {
        let own = interception.secrets.iter().filter_map(|secret| {
            let connector = connector(secret.roots.clone()?.into());
            Some(connector.map(|connector| (secret.hosts.clone(), connector)))
        });
        Ok(Self { usual: connector(interception.roots.clone())?, own: own.collect::<io::Result<_>>()? })
    }

    /// `target` is canonical.
    pub fn for_target(&self, target: &Target) -> Option<&TlsConnector> {
        self.own.iter().find(|(hosts, _)| hosts.contains(target)).map_or(&self.usual, |own| &own.1).as_ref()
    }
}

fn connector(roots: Arc<Vec<Der>>) -> io::Result<Option<TlsConnector>> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().map(|root| CertificateDer::from(&root[..])));
    let Ok(chains) = WebPkiServerVerifier::builder_with_provider(store.into(), provider()).build() else {
        return Ok(None);
    };
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier { chains, roots }))
        .with_no_client_auth();
    config.alpn_protocols = vec![HTTP_1.into()];
    Ok(Some(Arc::new(config).into()))
}

/// The usual checks. As OpenSSL does, it also accepts a trusted authority's own certificate from a server, which is
/// what `openssl req -x509` makes.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    roots: Arc<Vec<Der>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.chains.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The dates are checked before that, and have errors of their own.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.roots.iter().any(|root| root[..] == certificate[..]) =>
            {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
