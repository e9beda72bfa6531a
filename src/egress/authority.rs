//! A sandbox's own certificate authority, and the files through which its programs trust that.
//!
//! The authority signs one certificate, for the hosts that have secrets or rules. Its key is then dropped, so it can
//! vouch for no other host.

use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::certificates::VARIABLES;
use super::variables::{BUNDLE, JAVA_STORE};
use crate::error::Context;
use crate::host::LoadedSecret;
use crate::policy::network::Host;
use crate::worker::proxy::protocol::{Der, Interception, SecretScope};
use crate::{Manifest, Policy, Result};

/// The authorities that the host trusts: the system's, and those that its variables name.
pub(super) fn host_roots() -> Vec<Der> {
    let named = VARIABLES.into_iter().filter_map(std::env::var_os);
    let paths = named.flat_map(|paths| Vec::from_iter(std::env::split_paths(&paths)));
    let load = |path: PathBuf| match path.is_dir() {
        true => rustls_native_certs::load_certs_from_paths(None, Some(&path)),
        false => rustls_native_certs::load_certs_from_paths(Some(&path), None),
    };
    // What this process cannot read, it does not trust either.
    let found = [rustls_native_certs::load_native_certs()].into_iter().chain(paths.map(load));
    let roots = found.flat_map(|found| found.certs).map(|root| root.to_vec());
    std::collections::BTreeSet::from_iter(roots).into_iter().collect()
}

/// What the proxy needs, and the files for the guest.
pub(super) fn issue(
    policy: &Policy,
    secrets: &[LoadedSecret],
    roots: Arc<Vec<Der>>,
) -> Result<(Interception, Manifest)> {
    let hosts = secrets.iter().flat_map(|loaded| &loaded.secret.hosts).map(|target| &target.host);
    let hosts = hosts.chain(policy.request_rules().iter().map(|rule| &rule.host)).flat_map(Host::spellings);
    let names = std::collections::BTreeSet::from_iter(hosts.map(|host| host.bare()));
    let (authority, certificate, key) =
        sign(names.into_iter().collect()).doing("make the sandbox's certificate")?;
    let trusted = Vec::from_iter([&authority].into_iter().chain(roots.iter()));
    let files = Manifest::new()
        .file(BUNDLE, pem(&trusted))
        .file(JAVA_STORE, java_key_store(&trusted).doing("make a key store")?);
    let scope = |LoadedSecret { name, secret, .. }: &LoadedSecret| SecretScope {
        name: name.clone(),
        hosts: secret.hosts.clone(),
        headers: secret.headers(),
        roots: secret.roots.clone(),
    };
    Ok((Interception { certificate, key, roots, secrets: secrets.iter().map(scope).collect() }, files))
}

/// Returns the authority's certificate, and the hosts' with its key. Python's strict checks need the key usages and
/// the key identifiers.
fn sign(names: Vec<String>) -> Result<(Der, Der, Der), rcgen::Error> {
    let (authority_key, key) = (KeyPair::generate()?, KeyPair::generate()?);
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "Stockade sandbox authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let mut hosts = CertificateParams::new(names)?;
    hosts.distinguished_name.push(DnType::CommonName, "Stockade proxy");
    (hosts.is_ca, hosts.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
    hosts.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    hosts.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let signed = hosts.signed_by(&key, &Issuer::from_params(&authority, &authority_key))?;
    Ok((authority.self_signed(&authority_key)?.der().to_vec(), signed.der().to_vec(), key.serialize_der()))
}

fn pem(certificates: &[&Der]) -> Vec<u8> {
    let block = |der: &&Der| {
        // 48 bytes make the 64 characters of a line.
        let lines = String::from_iter(der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n"));
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    String::from_iter(certificates.iter().map(block)).into()
}

/// In the JKS format, which every JVM reads without a password. Its checksum is under the usual one, for keytool.
fn java_key_store(certificates: &[&Der]) -> Result<Vec<u8>, std::num::TryFromIntError> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;

    let text = |text: &str| {
        u16::try_from(text.len()).map(|length| [&length.to_be_bytes(), text.as_bytes()].concat())
    };
    let mut store = [MAGIC, VERSION, certificates.len().try_into()?].map(u32::to_be_bytes).concat();
    for (index, der) in certificates.iter().enumerate() {
        let (alias, created) = (text(&index.to_string())?, 0_u64.to_be_bytes());
        let length = u32::try_from(der.len())?.to_be_bytes();
        store.extend(
            [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &created, &text("X.509")?, &length, der]
                .concat(),
        );
    }
    let password = Vec::from_iter("changeit".encode_utf16().flat_map(u16::to_be_bytes));
    let checksum = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, &b"Mighty Aphrodite"[..], &store].concat());
    Ok([&store, checksum.as_ref()].concat())
}
