//! The certificate, which SIGHUP can replace.

use std::sync::{Arc, Mutex};

use stockade::Result;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::config::TlsFiles;
use super::reloadable_file::ReloadableFile;
use super::{config_error, lock};

pub(super) struct Tls {
    certificate: ReloadableFile,
    key: ReloadableFile,
    current: Mutex<TlsAcceptor>,
}

impl Tls {
    pub fn load(files: &TlsFiles) -> Result<Self> {
        let (certificate, key) =
            (ReloadableFile::open(&files.certificate)?, ReloadableFile::open(&files.key)?);
        Ok(Self { current: Mutex::new(read(&certificate, &key)?), certificate, key })
    }

    pub fn reload(&self) -> Result<()> {
        read(&self.certificate, &self.key).map(|fresh| *lock(&self.current) = fresh)
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        lock(&self.current).clone()
    }
}

#[expect(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the other provider is a large C build"
)]
pub(super) fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn read(certificate: &ReloadableFile, key: &ReloadableFile) -> Result<TlsAcceptor> {
    let lacks =
        |file: &ReloadableFile, what| config_error(format!("{:?} has no {what} in PEM form", file.path));
    let chain = CertificateDer::pem_slice_iter(&certificate.read()?).collect::<Result<Vec<_>, _>>();
    let chain =
        chain.ok().filter(|chain| !chain.is_empty()).ok_or_else(|| lacks(certificate, "certificate"))?;
    let secret =
        PrivateKeyDer::from_pem_slice(&key.read()?).map_err(|_| lacks(key, "unencrypted private key"))?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let mut config = builder
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
        .map_err(|cause| {
            config_error(format!("cannot use {:?} with the key {:?}: {cause}", certificate.path, key.path))
        })?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}
