//! A tenant whose policy has an allowlist.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;

use crate::client::sh;
use crate::{POLICY, prepared, tenant};

#[test]
fn a_tenant_reaches_its_hosts_and_the_audit_line_names_no_refused_one() {
    let [allowed, other] = [(); 2].map(|()| TcpListener::bind("127.0.0.2:0").unwrap());
    let [host, refused] = [&allowed, &other].map(|listener| listener.local_addr().unwrap().to_string());
    std::thread::spawn(move || {
        let (mut stream, _) = allowed.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\nhello").unwrap();
    });
    let mut server = prepared();
    server.write("patient.toml", format!("{POLICY}[network]\nallow = ['{host}']"));
    let server = server.started(&tenant("acme", ""));
    let out = server.client("acme").run(sh(format!("curl -fs {refused}; curl -s {host}"))).json(200);
    assert_eq!([&out["stdout"], &out["denials"][0]["name"]], ["hello", &refused]);
    assert_eq!(server.audit(1)[0]["denials"], json!([{"kind": "network", "count": 1}]));
}
