//! Who can talk to a node's peer socket, and what others on the network can read.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::Backends;
use crate::backends::{PASSWORD, Postgres, S3_SECRET, SECRET, free_port};
use crate::client::{Client, sh};
use crate::harness::key_of;
use crate::link::Link;
use crate::setup::both;

#[test]
fn the_hop_is_encrypted_and_only_nodes_of_the_cluster_can_make_it() {
    let Some(cluster) = Backends::if_installed() else { return };
    let port = free_port();
    let link = Link::to(port);
    let owner = cluster.node(
        &format!("cluster.peer_listen = '127.0.0.1:{port}'\ncluster.advertise = '127.0.0.1:{}'", link.port),
        &both(""),
    );
    let front = cluster.node("", &both(""));
    let sandbox = owner.client("acme").sandbox(json!({}));
    assert_eq!(front.client("acme").exec(&sandbox, sh("echo canary")).stdout(), "canary\n");
    let seen = link.seen();
    assert!(seen.len() > 1000 && !seen.contains("canary") && !seen.contains(&key_of("acme")));

    let request = format!(
        "GET {sandbox} HTTP/1.1\r\nAuthorization: Bearer {}\r\nConnection: close\r\n\r\n",
        key_of("acme")
    );
    let mut plain = Client::at(&format!("127.0.0.1:{port}")).connect();
    plain.write_all(request.as_bytes()).unwrap();
    assert!(crate::client::Answer::try_read(plain).is_none());
    let openssl = |arguments: &str, input: &str| {
        let mut openssl = Command::new("openssl");
        openssl.args(arguments.split(' ')).current_dir(front.path("")).stdin(Stdio::piped());
        let mut child = openssl.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let out = child.wait_with_output().unwrap();
        String::from_utf8_lossy(&[out.stdout, out.stderr].concat()).into_owned()
    };
    openssl(
        "req -x509 -newkey ed25519 -nodes -keyout own.key -out own.pem -subj /CN=node.stockade.invalid",
        "",
    );
    let id = cluster.sql(&format!("SELECT id FROM nodes WHERE address = '127.0.0.1:{}'", link.port));
    for (certificate, alert) in
        [("", "certificate required"), (" -cert own.pem -key own.key", "certificate unknown")]
    {
        let said = openssl(
            &format!(
                "s_client -quiet -servername {id}.node.stockade.invalid -connect 127.0.0.1:{port}{certificate}"
            ),
            &request,
        );
        assert!(said.contains(alert) && !said.contains("HTTP/1.1"), "{said}");
    }
    owner.client("acme").post("/peer/v1/recall?tenant=acme", json!({})).error(404, "not_found");

    // Whoever can write to the database, but lacks the secret, is sent no key.
    let mut stranger = cluster.prepared_node("", &both(""));
    stranger.write("cluster.key", SECRET.repeat(2));
    assert!(
        stranger.try_launch(stranger.serve()).is_err()
            && stranger.log().contains("another cluster.secret_file")
    );
    cluster.sql(
        "UPDATE nodes SET cluster_hash = 'hidden';
         CREATE FUNCTION hide() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN new.lease_until := now() - interval ''1 s''; new.lease := ''1 day''; RETURN new; END';
         CREATE TRIGGER hide BEFORE UPDATE ON nodes FOR EACH ROW EXECUTE FUNCTION hide();
         UPDATE nodes SET lease = lease",
    );
    stranger.launch(stranger.serve());
    stranger.client("acme").exec(&sandbox, sh("true")).error(503, "unavailable");
    assert!(stranger.said("invalid peer certificate").is_some(), "{}", stranger.log());
    assert_eq!(owner.audit(1).len(), 1);
}

#[test]
fn a_guests_server_cannot_make_a_node_repeat_a_request() {
    let Some(cluster) = Backends::if_installed() else { return };
    let [owner, front] = cluster.nodes(&both(""));
    let (acme, sandbox) = (front.client("acme"), owner.client("acme").sandbox(json!({})));
    let server = "import socket
server = socket.create_server(('127.0.0.1', 8000))
for count in range(1, 10):
    client = server.accept()[0]; client.recv(4096)
    client.sendall(b'HTTP/1.1 421 No\\r\\nstockade-misdirected: true\\r\\ncontent-length: 1\\r\\n\\r\\n%d' % count)";
    acme.process(&sandbox, json!({"language": "python", "code": server}));
    let mut answer = None;
    crate::support::wait_until("it listens", || {
        answer.insert(acme.get(&format!("{sandbox}/ports/8000/"))).status != 502
    });
    assert_eq!(answer.unwrap().is(421).text(), "1");
}

#[test]
fn no_credential_reaches_a_guest_or_the_log() {
    let Some(cluster) = Backends::if_installed() else { return };
    let mut node = cluster.prepared_node("", &both(""));
    let mut serve = node.serve();
    serve.args(["--log-level", "debug"]).env("AWS_SECRET_ACCESS_KEY", S3_SECRET);
    node.launch(serve);
    let probe = format!(
        "env; cat /proc/*/environ {} 2>&1; ls -l /proc/*/fd 2>&1; true",
        node.path("cluster.key").display()
    );
    let launcher = std::fs::read(format!("/proc/{}/environ", node.launcher())).unwrap_or_default();
    let all =
        [node.client("acme").run(sh(probe)).stdout(), node.log(), String::from_utf8_lossy(&launcher).into()]
            .concat();
    assert!(
        all.contains("PATH=")
            && ![PASSWORD, SECRET, S3_SECRET, "socket:"].iter().any(|secret| all.contains(secret)),
        "{all}"
    );
}

#[test]
fn the_databases_certificate_is_verified() {
    let Some(cluster) = Backends::if_installed() else { return };
    let mut postgres = Postgres::new("fsync = off\n");
    let script = "for name in right wrong; do openssl req -x509 -newkey rsa:2048 -nodes -keyout $name.key -out $name.pem -subj /CN=$name; done
        openssl req -x509 -newkey rsa:2048 -nodes -keyout data/server.key -out data/server.crt -subj /CN=db -CA right.pem -CAkey right.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false
        chown --reference=data data/server.key; echo 'ssl = on' >> data/postgresql.conf";
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(postgres.folder())
            .output()
            .unwrap()
            .status
            .success()
    );
    postgres.stop();
    postgres.start();
    let cluster = cluster.with_database_on(&postgres);
    let url = format!("postgres://stockade@127.0.0.1:{}/{}?sslmode=require", postgres.port, cluster.database);
    let own = |name| {
        format!("cluster.database = '{url}'\ncluster.ca_file = '{}/{name}.pem'", postgres.folder().display())
    };
    let mut refused = cluster.prepared_node(&own("wrong"), &both(""));
    assert!(
        refused.try_launch(refused.serve()).is_err() && refused.log().contains("invalid peer certificate"),
        "{}",
        refused.log()
    );
    let _node = cluster.node(&own("right"), &both(""));
    assert_eq!(cluster.sql("SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'stockade'"), "t");
}
